"""The files that a server would leave behind, since its processes always end by SIGKILL."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

FOLDER_VARIABLE = "MEGARL_SERVER_FOLDER"
_SHARED_MEMORY = Path("/dev/shm")
# Its load report, the queue between its ranks, and multiprocessing's locks. A server also maps files of the trainer's.
_PREFIXES = ("sglang_loads_", "sgl_shm_", "sem.mp-")
_LONGEST_TEMP_PATH = 48  # Its sockets are up to two folders further down, and a socket's path has at most 107 bytes.


def make_temp_folder() -> Path:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="megarl-sglang-", dir=None if is_short else "/tmp"))


class Leftovers:
    """The temp folder of one server's process group, and its files in shared memory."""

    def __init__(self, process_group: int, folder: Path) -> None:
        self._group, self._folder, self._shared = process_group, folder, set[Path]()

    def note_shared_memory(self) -> None:
        """Their names are random, so they can be told from other servers' only while the processes map them."""
        inodes = {entry.inode(): Path(entry) for entry in _shared_memory_entries() if Path(entry) not in self._shared}
        if inodes:
            self._shared |= {inodes[inode] for inode in self._mapped_inodes() & inodes.keys()}

    def unlink_shared_memory(self) -> None:
        """The processes keep what they have mapped, and the kernel frees it when they end."""
        self.note_shared_memory()
        while self._shared:
            self._shared.pop().unlink(missing_ok=True)

    def remove(self) -> None:
        self.unlink_shared_memory()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _mapped_inodes(self) -> set[int]:
        """A semaphore is mapped under a name that it no longer has, so only the inode identifies it."""
        inodes: set[int] = set()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # It has ended meanwhile.
                if os.getpgid(int(process.name)) == self._group:
                    lines = (process / "maps").read_text(errors="replace").splitlines()
                    inodes.update(int(line.split()[4]) for line in lines if f" {_SHARED_MEMORY}/" in line)
        return inodes


def _shared_memory_entries() -> list[os.DirEntry[str]]:
    try:
        with os.scandir(_SHARED_MEMORY) as entries:
            return [entry for entry in entries if entry.name.startswith(_PREFIXES)]
    except OSError:  # Ending a server must go on, even with no file descriptor left.
        return []
