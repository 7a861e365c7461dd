"""Removes a server's temporary files. Its processes always end by SIGKILL, so they never do that themselves."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

FOLDER_VARIABLE = "MEGARL_SERVER_FOLDER"
_SHARED_MEMORY = Path("/dev/shm")
# SGLang's load report, the queue between its ranks, and multiprocessing's locks. Other mapped files are the trainer's.
_PREFIXES = ("sglang_loads_", "sgl_shm_", "sem.mp-")
_LONGEST_TEMP_PATH = 48  # Its sockets are up to two folders further down, and a socket's path has at most 107 bytes.


def make_temp_folder() -> Path:
    """Create a server's temp folder, in /tmp if the usual place is too long for a Unix socket's path."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="megarl-sglang-", dir=None if is_short else "/tmp"))


class ServerTempFiles:
    """Tracks the temp folder of one server's process group, and the files that it has in /dev/shm."""

    def __init__(self, process_group: int, folder: Path) -> None:
        self._group, self._folder, self._shared = process_group, folder, set[Path]()

    def note_shared_memory(self) -> None:
        """Record the server's files in /dev/shm. Their names are random, so only its live mappings identify them."""
        inodes = {entry.inode(): Path(entry) for entry in _shared_memory_entries() if Path(entry) not in self._shared}
        if inodes:
            self._shared |= {inodes[inode] for inode in self._mapped_inodes() & inodes.keys()}

    def unlink_shared_memory(self) -> None:
        """Unlink the server's files in /dev/shm. Its mappings stay valid, and the kernel frees them when it ends."""
        self.note_shared_memory()
        while self._shared:
            self._shared.pop().unlink(missing_ok=True)

    def remove(self) -> None:
        """Remove the files in /dev/shm and the temp folder."""
        self.unlink_shared_memory()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _mapped_inodes(self) -> set[int]:
        """Return the inodes in /dev/shm that the processes map. Names would not do: a semaphore's has changed."""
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
