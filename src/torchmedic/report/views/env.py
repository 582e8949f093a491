"""The machine."""

from torchmedic.core.units import format_size
from torchmedic.records.run import Run
from torchmedic.report.view import Table, View


def view(run: Run) -> View:
    machine, torch = run.machine, run.summary["torch"]
    quota = f"a cgroup quota of {machine['cpu_quota']:g}" if machine["cpu_quota"] else "no quota"
    usable = f"{machine['affinity']} in the affinity mask and {quota}"
    rows = [
        ["cores", f"{machine['cores']}, with {usable}"],
        ["memory", format_size(machine["memory"])],
        ["huge pages", machine["hugepages"] or "none"],
        ["system", machine["system"]],
        ["Python", machine["python"]],
        ["torch", f"{machine['torch']}, {torch['isa']} kernels, {torch['threads']} threads"],
        ["oneDNN", f"{torch['onednn']}, for {', '.join(torch['onednn_dtypes']) or 'no dtype'}"],
    ]
    # Format 1 run files have no such entry.
    if "native_kernels" in torch:
        rows.append(["native kernels", torch["native_kernels"]])
    blocks = [
        Table("", [], rows),
        Table("Environment", [], [list(item) for item in machine["environment"].items()]),
        Table("Unavailable", [], sorted(map(list, run.summary["unavailable"].items()))),
    ]
    return View(f"torchmedic {machine['torchmedic']}", machine["cpu"], [*blocks])
