"""Counts what a compiled GPU program does, from XLA's text of it."""

import collections
import re

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_OPERATION = re.compile(r"(?<!\w)([a-z][a-z-]*)\(")
_KERNELS = {"fusion", "custom-call", "copy", "sort"}
_COLLECTIVE = re.compile(r"(all-(reduce|gather|to-all)|reduce-scatter|collective-\w+)(-start)?")
_CALLED = re.compile(r"(?:to_apply|calls|true_computation|false_computation)=%?([\w.-]+)")


def counts(text: str) -> dict[str, int]:
    """For one run, in which each loop of unknown length takes no turn and each branch is taken.

    A GPU waits for its host at each branch, and each time that it asks whether such a loop goes on.
    """
    bodies = dict(_COMPUTATION.findall(text))
    unknown: set[str] = set()

    def of(name: str) -> collections.Counter[str]:
        total: collections.Counter[str] = collections.Counter()
        for line in bodies[name].splitlines():
            found = _OPERATION.search(line.partition(" = ")[2])
            operation = found[1] if found else ""
            if operation == "while":
                body = re.findall(r"body=%?([\w.-]+)", line)[0]
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                total.update(
                    {key: x * int(turns[1] if turns else 0) for key, x in of(body).items()}
                )
                if not turns:
                    unknown.add(body)
                    total["host_waits"] += 1
            elif operation in ("call", "async-start", "conditional"):
                listed = "".join(re.findall(r"branch_computations=\{(.*?)\}", line))
                for called in _CALLED.findall(line) + re.findall(r"[\w.-]+", listed):
                    total.update(of(called))
                total["host_waits"] += operation == "conditional"
            else:
                total["launches"] += operation in _KERNELS
                total["collectives"] += bool(_COLLECTIVE.fullmatch(operation))
        return total

    total = of(re.findall(r"^ENTRY %?([\w.-]+)", text, re.M)[0])
    found = {name: total[name] for name in ("launches", "collectives", "host_waits")}
    return found | {"loops_of_unknown_length": len(unknown)}
