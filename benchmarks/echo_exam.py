"""Measures an unsorted exam on a PanEcho bundle that has the view classifier: the server's memory, and its time."""

import argparse
import time
from itertools import cycle, islice
from pathlib import Path

import psutil
import torch

from benchmarks.echo_study import run_eager_panecho
from benchmarks.timing import (
    encode_multipart,
    measure_memory_mb,
    measure_seconds,
    post_successfully,
    print_timings,
    sample_in_background,
)
from demur.inference.cores import count_available_cores
from demur_training.importers.panecho import PREPROCESSING, PanEcho
from tests.samples import convert_video_to_dicom
from tests.servers import run_server

PLAX_VIDEO = "cardiac-tamponade_plax.mp4"


def convert_videos(directory, skipped_frames=0):
    """Return each video of `directory` as a DICOM clip of one study, by name."""
    paths = sorted(directory.glob("*.mp4"))
    return {path.name: convert_video_to_dicom(path, skipped_frames, StudyInstanceUID="1.2.3") for path in paths}


def post_exam(client, clips):
    """Post `clips`, and return how many were graded."""
    (study,) = post_successfully(client.base_url.port, *encode_multipart(*clips))["results"]
    return sum(clip["used"] for clip in study["clips"])


def measure_cpu_seconds(pid):
    """Return the CPU time used so far by process `pid` and its descendants."""
    process = psutil.Process(pid)
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def measure_speed(client, directory, copy_count):
    """The baseline runs one copy of each video, and its time is multiplied by `copy_count`."""
    copies = [list(convert_videos(directory, skipped_frames).values()) for skipped_frames in range(copy_count)]
    clips = [clip for copy in copies for clip in copy]
    torch.set_num_threads(count_available_cores())
    network = PanEcho().eval()
    with torch.inference_mode():
        network(torch.zeros(1, *PREPROCESSING.input_shape))  # warm-up
    start_cpu_s = time.process_time()
    baseline_s = copy_count * measure_seconds(lambda: run_eager_panecho(network, copies[0], "cpu"))
    baseline_cpu_s = copy_count * (time.process_time() - start_cpu_s)
    start_cpu_s = measure_cpu_seconds(client.process.pid)
    used_counts = []
    demur_s = measure_seconds(lambda: used_counts.append(post_exam(client, clips)))
    demur_cpu_s = measure_cpu_seconds(client.process.pid) - start_cpu_s
    timings = {"pydicom and eager PyTorch, on every clip": baseline_s, "POST /predict": demur_s}
    print_timings(f"An exam of {len(clips)} clips, of which {copy_count} are PLAX", timings)
    print(f"  CPU time: {baseline_cpu_s:.0f} s and {demur_cpu_s:.0f} s")
    print(f"  The baseline ran {len(copies[0])} clips; its times are multiplied by {copy_count}.")
    assert used_counts == [copy_count], used_counts


def measure_memory(client, directory, clip_counts):
    """Each exam has one PLAX clip, and repeats the other videos."""
    other_clips = convert_videos(directory)
    plax_clip = other_clips.pop(PLAX_VIDEO)
    print(f"Idle: the server uses {measure_memory_mb(client.process.pid):,.0f} MB", flush=True)
    for clip_count in clip_counts:
        clips = [plax_clip, *islice(cycle(other_clips.values()), clip_count - 1)]
        with sample_in_background(lambda: measure_memory_mb(client.process.pid)) as samples:
            assert post_exam(client, clips) == 1
        upload_mb = sum(map(len, clips)) / 1e6
        print(f"{clip_count} clips, {upload_mb:,.0f} MB: the server peaks at {max(samples):,.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.echo_exam", description=__doc__)
    parser.add_argument("bundle", help="the output of demur-train import panecho")
    parser.add_argument("directory", type=Path, help="DEMUR_DATA's directory echo")
    parser.add_argument("--only", choices=("memory", "speed"), help="skip the other measurement")
    parser.add_argument("--clip-counts", type=int, nargs="+", default=[5, 500], help="exam sizes, for memory")
    parser.add_argument("--copy-count", type=int, default=6, help="copies of each video, for speed")
    arguments = parser.parse_args()
    with run_server("--models", arguments.bundle, "--device", "cpu") as server:
        # Memory is measured first, because the peak of several graded clips could hide growth.
        if arguments.only != "speed":
            measure_memory(server, arguments.directory, arguments.clip_counts)
        if arguments.only != "memory":
            measure_speed(server, arguments.directory, arguments.copy_count)
