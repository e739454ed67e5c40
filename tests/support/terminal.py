"""A command in a pseudo-terminal, with the screen that a person would see."""

import os
import select
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress

import pyte

from scripts.support.processes import wait_until

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"


class Terminal:
    def __init__(self, keyboard, process, screen):
        self._keyboard, self.process, self.screen = keyboard, process, screen
        self._stream = pyte.ByteStream(screen)
        self.received = b""
        screen.write_process_input = self.type  # a line editor asks where the cursor is

    @property
    def lines(self):
        with suppress(OSError):  # the command has ended
            while select.select([self._keyboard], [], [], 0)[0] and (data := os.read(self._keyboard, 65536)):
                self.received += data
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip().splitlines()

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def wait_for(self, text):
        """Until the last line holds it."""
        wait_until(lambda: text in "".join(self.lines[-1:]) or self.process.poll() is not None)
        assert text in "".join(self.lines[-1:]), "\n".join(self.lines)

    def enter(self, keys, until=">>> Send a message"):
        """The lines that appear before the next prompt."""
        before = len(self.lines)
        self.type(keys + "\r")
        wait_until(lambda: len(self.lines) > before or self.process.poll() is not None)
        self.wait_for(until)
        return self.lines[before:-1]

    def end(self):
        """Its exit status."""
        wait_until(lambda: self.lines is not None and self.process.poll() is not None)
        return self.process.returncode


@contextmanager
def in_terminal(command, *, env, cwd=None, rows=200, columns=100):
    def take_terminal():
        os.login_tty(device)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # tests that run in a shell's background inherit it ignored

    keyboard, device = os.openpty()
    termios.tcsetwinsize(device, (rows, columns))
    env = env | {"TERM": "xterm-256color"}
    process = subprocess.Popen(list(map(str, command)), env=env, cwd=cwd, preexec_fn=take_terminal)
    os.close(device)
    try:
        yield Terminal(keyboard, process, pyte.Screen(columns, rows))
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
