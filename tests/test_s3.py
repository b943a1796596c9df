"""Data, models and checkpoints on S3, against moto's server on loopback."""

import fsspec
import pytest
import zarr
from numpy.testing import assert_allclose

import dtensor as dt
from dtensor.cli import main


@pytest.fixture(scope="module")
def bucket():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server.start()
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
        patch.setitem(fsspec.config.conf, "s3", options)
        fsspec.filesystem("s3").mkdir("lab")
        yield "s3://lab"
        server.stop()


@pytest.fixture(scope="module")
def stored(bucket):
    values = dt.synthetic.cp((80, 64, 60), 3, noise=0.1)[0].compute()
    zarr.create_array(f"{bucket}/x.zarr", data=values, chunks=(40, 32, 60))
    return f"{bucket}/x.zarr", values


def test_open_checkpoint_and_save(bucket, stored):
    url, values = stored
    options = {"method": "singleshot", "checkpoint": f"{bucket}/fit"}
    with pytest.raises(ZeroDivisionError):
        dt.tucker(url, 3, callback=lambda _: 1 / 0, **options)
    with pytest.raises(ValueError, match="rank"):
        dt.tucker(url, 2, **options)
    dt.tucker(dt.open(url), 3, **options).save(f"{bucket}/model")
    whole = dt.tucker(url, 3, method="singleshot")
    assert_allclose(dt.load(f"{bucket}/model").to_numpy(), whole.to_numpy(), atol=1e-10)
    assert whole.error == pytest.approx(whole.score(values))


def test_the_command_line(bucket, stored, capsys):
    paths = ["-o", f"{bucket}/cp", "--checkpoint", f"{bucket}/cp-fit"]
    assert main(["cp", stored[0], "--rank=3", "-q", *paths]) == 0
    assert main(["info", f"{bucket}/cp-fit"]) == 0
    assert "finished" in capsys.readouterr().out
    assert dt.load(f"{bucket}/cp").error == pytest.approx(0.1, abs=0.002)
