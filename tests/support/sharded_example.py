"""The FSDP2 example as a job that trains until it is told to finish."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.journey import Run

EXAMPLES = Path(__file__).parents[2] / "examples"


class ShardedExample(Run):
    """After its loop, each rank saves its part of the model to the output folder."""

    ENDING = """\
    if Path(params["cue"]).exists():
        loop.stop()

torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id=loop.output_dir / "parts")
"""

    def __init__(self, client, folder, **fields):
        self._folder, code = folder, folder / "code"
        source = (
            (EXAMPLES / "sharded/train.py").read_text().replace("steps_per_epoch=50", "steps_per_epoch=5")
        )
        code.mkdir()
        head, end, _ = source.partition("\ndist.destroy_process_group()")
        (code / "train.py").write_text(f"import torch.distributed.checkpoint\n{head}{self.ENDING}{end}")
        params = {"steps": 10**6, "width": 8, "layers": 1, "cue": str(folder / "cue")}
        super().__init__(client, "train.py", code, params=params, **fields)

    def finish(self):
        """Checks that the parts which the ranks saved make up the weights of the job's last checkpoint."""
        (self._folder / "cue").touch()
        self.reaches("succeeded")
        self.client.download(self.id, self._folder / "out")
        self.client.download(self.id, self._folder / "last", checkpoint="latest")
        weights = self._folder / "last/model.safetensors"
        dcp_to_torch_save(self._folder / "out/parts", self._folder / "parts.pt")
        torch.testing.assert_close(torch.load(self._folder / "parts.pt"), load_file(weights), rtol=0, atol=0)
