from shoal.service.runtime.node.output_keeper import FolderWriter


def test_the_last_worker_to_leave_is_told_so_once(tmp_path):
    first, second = FolderWriter(tmp_path / "writers"), FolderWriter(tmp_path / "writers")
    assert [first.leave(), second.leave(), second.leave()] == [False, True, False]
