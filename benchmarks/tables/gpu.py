"""The tables of what was measured on a GPU."""

from benchmarks.tables.accuracy import named
from benchmarks.tables.stored import costs, figure, stored
from distcl.reporting.wording import markdown_table

JOBS = {"GanTraining": "generator and critic", "Phase": "student"}


def gpu_accuracy():
    names = named("compare/mnist-") | {"evocl": "evocl/mnist-t5-default", "cleas": "cleas/permuted-cleas"}
    rows = [
        [f"`{method}`", figure(f"gpu/{name}", "final_accuracy"), figure(name, "final_accuracy")]
        for method, name in sorted(names.items())
        if method not in ("dsal", "lda", "ranpac", "replay", "derpp")  # they have not run on a GPU as they are
    ]
    return markdown_table(["Method", "GPU, one seed", "CPU"], rows)


def gpu_population():
    names = {"128": "mnist-t5-default", "1,024": "mnist-t5-1024", "8,192": "mnist-8192"}
    rows = [
        [size, figure(f"gpu/evocl/{name}", "final_accuracy"), costs(f"gpu/evocl/{name}")[1]]
        for size, name in names.items()
    ]
    return markdown_table(["λ", "Final accuracy", "Time"], rows)


def gpu_steps():
    rows = []
    for case, jobs in stored("gpu/speed/steps")["step_milliseconds"].items():
        for job, times in jobs.items():
            if "group" not in case or job == "GanTraining":
                plain, graphs = times["plain"], times["graphs"]
                rows.append(
                    [f"`{case}`", JOBS.get(job, "network"), f"{plain:.2f}", f"{graphs:.2f}", f"{plain / graphs:.1f}"]
                )
    return markdown_table(["Preset", "What trains", "Plain, ms", "Graphs, ms", "Ratio"], rows)


def gpu_generations():
    times = stored("gpu/speed/steps")["generation_milliseconds"]
    rows = [[f"`{case}`", f"{time:.1f}"] for case, time in times.items()]
    return markdown_table(["Preset", "Milliseconds a generation"], rows)
