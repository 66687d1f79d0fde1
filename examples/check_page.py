"""Checks the C blocks of a Markdown page.

A block that follows a link to a file in examples/ must be part of that file. Any other block must
be a whole program, which is compiled with the command given and run.

usage: check_page.py PAGE COMPILER [ARGUMENT...]
"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def squeezed(code: str) -> str:
    return " ".join(code.split())


def compile_and_run(code: str, compiler: str, arguments: list[str]) -> None:
    with TemporaryDirectory() as folder:
        source, program = Path(folder, "example.c"), Path(folder, "example")
        source.write_text(code, encoding="utf-8")
        subprocess.run([compiler, source, *arguments, "-o", program], check=True)
        subprocess.run([program], check=True)


def main(page: Path, compiler: str, arguments: list[str]) -> None:
    pieces = re.split(r"```c\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    if len(pieces) == 1:
        sys.exit(f"{page} has no C")
    for text, code in zip(pieces[:-1:2], pieces[1::2], strict=True):
        last_paragraph = text.rstrip().split("\n\n")[-1]
        links = re.findall(r"\(([./]*examples/\S+\.[ch])\)", last_paragraph)
        if not links:
            compile_and_run(code, compiler, arguments)
        elif squeezed(code) not in squeezed((page.parent / links[-1]).read_text(encoding="utf-8")):
            sys.exit(f"{page}: this is not in {links[-1]}:\n{code}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
