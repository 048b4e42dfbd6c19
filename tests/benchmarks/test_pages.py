from benchmarks import pages
from shoal.service.history import downsampling
from shoal.service.jobs import browse


def test_the_pages_can_read_what_the_benchmark_stores(service, admin):
    pages.fill(service.database, jobs=60, points=1500)
    listing = browse.browse(service, admin, descending=False)
    assert (listing.total, len(listing.jobs)) == (60, 50)
    curve = downsampling.curve(service, admin, listing.jobs[0].id, "loss", buckets=10)
    assert (curve.samples[-1], max(curve.values)) == (128 * 1499, pages.SPIKE)
