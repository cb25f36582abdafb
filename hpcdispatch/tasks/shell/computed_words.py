"""What a shell script may make of its arguments, where only running it would tell for certain."""

import functools
import re
from collections.abc import Iterable, Sequence

_PARENTHESES = r"\((?:[^()]|\([^()]*\))*\)"
#: Each kind of computed text gives way to a variable, of which `values` lists the candidates.
_COMPUTED = {
    rf"\$\({_PARENTHESES}\)": "${_NEAR}",
    rf"\$(?=\(\s*printf\b){_PARENTHESES}": "${_PADDED}",
    rf"\$(?=\(\s*basename\b){_PARENTHESES}": "${_STEM}",
    rf"\$(?=\([^()]*\b(?:sed|awk|head|tail)\b){_PARENTHESES}": "${_LINE}",
    r"\$OPTARG\b|\$\{OPTARG\}": "${_ANY}",
}
_READ = re.compile(r"\bread((?: +-\w+)*)((?: +[A-Za-z_]\w*)+)")
_FUNCTION = re.compile(r"(?m)^\s*(?:function\s+([\w-]+)|([\w-]+)\s*\(\))")
_MAX_LISTED = 1000


def functions_in(text: str) -> set[str]:
    return {"".join(found) for found in _FUNCTION.findall(text)}


@functools.lru_cache(maxsize=64)
def with_guesses(text: str) -> str:
    """The script with a variable in the place of each text that it computes."""
    for pattern, variable in _COMPUTED.items():
        text = re.sub(pattern, variable, text)
    if functions_in(text) or re.search(r"\bshift\b", text):
        text = re.sub(r"\$[1-9]|\$\{[1-9]\}", "${_ANY}", text)
    return _READ.sub(lambda found: "".join(f"\n{n}=${{_FIELD}}\n" for n in found[2].split()), text)


def values(text: str, words: Sequence[str], lists: Iterable[str]) -> dict[str, list[str]]:
    """Candidate values, from the script's arguments (`words`) and the texts of files (`lists`)."""
    numbers = [int(word) for word in words if re.fullmatch("[0-9]{1,9}", word)]
    names = [word.rpartition("/")[2] for word in words]
    tables = [each.splitlines() for each in lists]
    lines = [line for table in tables for n in numbers for line in table[max(n - 1, 0) : n]]
    all_lines = [line for table in tables for line in table[:_MAX_LISTED]]
    return {
        "_ANY": [*words],
        "_NEAR": [str(n + step) for n in numbers for step in (-1, 0, 1)],
        "_PADDED": [f"{n:0{size}}" for size in {*re.findall(r"%0(\d)d", text)} for n in numbers],
        "_STEM": [*names, *(name.partition(".")[0] for name in names)],
        "_LINE": _with_fields(lines),
        "_FIELD": _with_fields(all_lines)[:_MAX_LISTED],
    }


def _with_fields(lines: list[str]) -> list[str]:
    parts = (part for line in lines for part in (line, *re.split(r"[\s,;]+", line[:1000])))
    return [part for part in dict.fromkeys(parts) if 0 < len(part) < 300]
