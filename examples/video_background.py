"""Subtract the background from a video in Zarr, with a robust Tucker model.

A model of low rank in time holds what stays the same from frame to frame, so its residual is what
moves. Under Huber's loss, whoever passes by leaves no trace in it. Each fit's foreground is
compared with that of the temporal median. "als" and "mwu" are least-squares CP models.

Give a video from a fixed camera, such as OpenCV's vtest.avi (Debian package opencv-doc), or a .npy
of frames x rows x columns. Needs matplotlib, and av for a video.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import zarr
from matplotlib.figure import Figure

import dtensor as dt


def frames(path):
    if path.suffix == ".npy":
        yield from np.load(path, mmap_mode="r")
        return
    import av

    with av.open(str(path)) as file:
        for frame in file.decode(video=0):
            yield frame.to_ndarray(format="gray")


def to_zarr(path, store, depth=64):
    """Chunks cut every mode, so that a sample along any mode can leave most of them unread."""
    source, video = frames(path), None
    while batch := [frame for _, frame in zip(range(depth), source)]:
        if video is None:
            shape = batch[0].shape
            chunks = (depth, *(-(-n // 6) for n in shape))
            video = zarr.create_array(store, shape=(0, *shape), chunks=chunks, dtype=batch[0].dtype)
        video.append(np.stack(batch))
    return video


def fit(name, video, rank):
    if name == "huber":  # two images, each with its own course in time, follow the light
        return dt.tucker(video, (rank or 2, None, None), loss="huber", tol=1e-2)
    return dt.cp(video, rank or 30, method=name, tol=3e-3)


def show(row, name, background, foreground):
    for axes, title, image in zip(
        row, ("background", "foreground"), (background, 255 * ~foreground)
    ):
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        axes.set(title=f"{name}: {title}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("video", type=Path)
parser.add_argument("--fits", nargs="+", choices=["huber", "als", "mwu"], default=["huber"])
parser.add_argument("--rank", type=int, help="in time for huber (2), or of CP (30)")
parser.add_argument("--threshold", type=float, default=30, help="grey levels that are foreground")
parser.add_argument("--output", default="background.png")
args = parser.parse_args()

figure = Figure((10, 2.7 * (1 + len(args.fits))), layout="constrained")
rows = figure.subplots(1 + len(args.fits), 3, subplot_kw={"xticks": [], "yticks": []})
with tempfile.TemporaryDirectory() as folder:
    video = to_zarr(args.video, str(Path(folder, "video.zarr")))
    step = max(video.shape[0] // 100, 1)
    judged = video[::step].astype(np.float32)  # few enough for memory
    median, shown = np.median(judged, axis=0), len(judged) // 2
    moving = np.abs(judged - median) > args.threshold
    show(rows[0, 1:], "median", median, moving[shown])
    for row in rows:
        row[0].imshow(judged[shown], cmap="gray", vmin=0, vmax=255)
        row[0].set(title=f"frame {shown * step}")
    for row, name in zip(rows[1:], args.fits):
        model = fit(name, video, args.rank)
        background = model[::step]
        flagged = np.abs(judged - background) > args.threshold
        overlap = (flagged & moving).sum() / max((flagged | moving).sum(), 1)
        print(
            f"{name}: error {model.error:.4f}, {model.report.passes:.1f} passes, "
            f"{model.report.seconds:.1f} s. It flags {flagged.mean():.2%} of the pixels, and the "
            f"median {moving.mean():.2%}; their intersection over union is {overlap:.3f}."
        )
        show(row[1:], name, background[shown], flagged[shown])
figure.savefig(args.output, dpi=80)
print(f"Wrote {args.output}")
