"""Reading the limits of a process's cgroups."""

import pytest

from megarl.core.system.limits import cgroup_memory_limit, cgroup_task_limit

V1, V2 = "cgroup cgroup rw,memory,pids", "cgroup2 cgroup2 rw"
NO_LIMIT = 9223372036854771712


@pytest.mark.parametrize(
    ("line", "root", "source", "files", "memory", "tasks"),
    [
        # Slurm limits the job, and its tasks are further down.
        ("0::/job/step/task", "/", V2, {"job/memory.max": 7, "job/step/task/memory.max": "max"}, 7, None),
        ("4:memory,pids:/job/step", "/", V1, {"job/memory.limit_in_bytes": 7, "job/step/pids.max": 9}, 7, 9),
        ("0::/job", "/", V2, {"other/memory.max": 7, "job/memory.max": "max", "job/pids.max": "max"}, None, None),
        # A container sees its own cgroup at the mount's root.
        ("0::/", "/", V2, {"memory.max": 7, "pids.max": 9}, 7, 9),
        ("4:memory:/docker/a/b", "/docker/a", V1, {"memory.limit_in_bytes": 8, "b/memory.limit_in_bytes": 7}, 7, None),
        (
            "4:memory:/pod/a",
            "/pod/a",
            V1,
            {"memory.limit_in_bytes": NO_LIMIT, "memory.stat": "cache 1\nhierarchical_memory_limit 7"},
            7,
            None,
        ),
        ("3:cpu:/job", "/", V1, {"job/memory.limit_in_bytes": 7}, None, None),
    ],
)
def test_cgroup_limits_with_their_ancestors(line, root, source, files, memory, tasks, tmp_path):
    for name, value in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(f"9:name=systemd:/other\n{line}\n")
    mounts = ["1 0 8:1 / / rw - ext4 /dev/sda1 rw", f"2 1 0:3 {root} {tmp_path}/groups rw shared:4 - {source}"]
    (tmp_path / "mountinfo").write_text("\n".join(mounts))
    assert (cgroup_memory_limit(tmp_path), cgroup_task_limit(tmp_path)) == (memory, tasks)
