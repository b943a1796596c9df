"""Subtract the background from a video in Zarr, with exact ALS and with CPD-MWU.

A CP model of low rank holds what stays the same from frame to frame, so its residual is what moves.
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


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("video", type=Path)
parser.add_argument("--rank", type=int, default=30)
parser.add_argument("--output", default="background.png")
args = parser.parse_args()

figure = Figure((10, 5.4), layout="constrained")
with tempfile.TemporaryDirectory() as folder:
    video = to_zarr(args.video, str(Path(folder, "video.zarr")))
    shown = video.shape[0] // 2
    frame = video[shown]
    for row, method in zip(figure.subplots(2, 3), ("als", "mwu")):
        model = dt.cp(video, args.rank, method=method, tol=3e-3)
        report = model.report
        print(
            f"{method}: error {model.error:.4f}, {report.passes:.1f} passes, {report.seconds:.1f} s"
        )
        background = model[shown]
        foreground = 255 - np.abs(frame - background)
        images = {
            "frame": frame,
            f"{method}: background": background,
            f"{method}: foreground": foreground,
        }
        for axes, (title, image) in zip(row, images.items()):
            axes.imshow(image, cmap="gray", vmin=0, vmax=255)
            axes.set(title=title, xticks=[], yticks=[])
figure.savefig(args.output, dpi=80)
print(f"Wrote {args.output}")
