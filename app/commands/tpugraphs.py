"""`relay-gym tpugraphs`: the dataset, CPU recordings in its format, and the cost model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from relay_gym.commands._shared import Json, Seed, Target, emit, progress, say, split_names
from relay_gym.commands._stopping import gentle_stop
from relay_gym.core.errors import Error, UsageError
from relay_gym.core.ownership import begins_with, claim_file, is_noted, note

if TYPE_CHECKING:
    from relay_gym.benchmarks.tpugraphs import GraphFile

_WHERE = "A .npz file, any level of the dataset's folder tree, or a tpugraphs:// URI."
_SHIPPED = "tpugraphs://layout-cpu-shipped"
_EVALUATED_CONFIGS = 1000

Data = Annotated[str, typer.Argument(help=_WHERE)]
Collection = Annotated[
    str | None, typer.Option(help="Keep one collection, such as layout-xla-default or tile-xla.")
]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default a GPU if there is one.")]
Root = Annotated[
    Path | None,
    typer.Option(
        "--out", help="The tree's root. Default: $RELAY_GYM_TPUGRAPHS or ~/data/tpugraphs."
    ),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="TpuGraphs: get, describe and record data, and train a cost model on it. "
        "tpugraphs:// URIs look in $RELAY_GYM_TPUGRAPHS, or else in ~/data/tpugraphs.",
        short_help="Work with TpuGraphs data and its cost model.",
        no_args_is_help=True,
    )
    for command in (info, download, record, train, predict):
        group.command()(command)
    group.command("eval")(evaluate)
    app.add_typer(group, name="tpugraphs")


def info(
    paths: Annotated[list[str], typer.Argument(metavar="FILE_OR_DIR...", help=_WHERE)],
    as_json: Json = False,
) -> None:
    """Describe files, a line for each graph."""
    from relay_gym.benchmarks.tpugraphs import find_files

    files = [file for path in paths for file in find_files(path)]
    columns = ("kind", "nodes", "configurable", "configs", "unique_configs", "labelled")
    if not as_json:
        print(*(f"{column:>7}" for column in columns), "file", sep="  ")
    unreadable = False
    for file in files:
        try:
            facts = file.load().describe()
        except Error as error:
            say(f"error: {error}")
            unreadable = True
            continue
        cells = [str(facts[column]).rjust(max(7, len(column))) for column in columns]
        emit({**_place(file), **facts}, as_json, "  ".join([*cells, _label(file)]))
    raise typer.Exit(2 if unreadable else 0)


def download(
    collection: Annotated[
        str, typer.Argument(help="layout-{xla,nlp}-{default,random} or tile-xla.")
    ],
    splits: Annotated[str, typer.Option("--split", help="Which splits.")] = "train,valid,test",
    out: Root = None,
    url: Annotated[str | None, typer.Option(help="A mirror of upstream's folder.")] = None,
    as_json: Json = False,
) -> None:
    """Fetch and unpack upstream's archives. Run it again to resume."""
    from relay_gym.benchmarks.tpugraphs import data_root
    from relay_gym.benchmarks.tpugraphs import download as upstream

    for split in split_names(splits) or [splits]:
        with progress(f"{collection} {split}", 1) as update:
            files = upstream.download(
                collection,
                split,
                out or data_root(),
                url or upstream.UPSTREAM,
                lambda done, total: update(done / total if total else 0, f"{done / 1e6:.1f} MB"),
            )
        fields = {"collection": collection, "split": split, "files": len(files)}
        folder = str(files[0].parent)
        emit({**fields, "folder": folder}, as_json, f"{len(files)} files in {folder}")


def record(
    benchmarks: Annotated[
        list[str] | None,
        typer.Argument(help="Relay files or URIs to time. Default: small networks."),
    ] = None,
    out: Root = None,
    graphs: Annotated[int, typer.Option(min=1, max=10_000, help="How many small networks.")] = 48,
    configs: Annotated[int, typer.Option(help="Layouts for each graph.")] = 48,
    seconds: Annotated[float, typer.Option(help="The most time for one timing.")] = 0.05,
    families: Annotated[
        bool, typer.Option("--families", help="Time networks of twelve families. It resumes.")
    ] = False,
    seed: Seed = 0,
    target: Target = "llvm",
    as_json: Json = False,
) -> None:
    """Time layouts with TVM on this CPU.

    They become the collection layout-cpu-local.
    """
    from relay_gym.benchmarks import get_benchmark
    from relay_gym.benchmarks.tpugraphs import data_root
    from relay_gym.benchmarks.tpugraphs.families import small_network
    from relay_gym.benchmarks.tpugraphs.recording import record_collection, record_families

    if benchmarks and families:
        raise UsageError("give either graphs of your own or --families")
    if benchmarks:
        chosen = {
            Path(name).name.removesuffix(".relay"): get_benchmark(name).graph for name in benchmarks
        }
        if len(chosen) < len(benchmarks):
            raise UsageError("two of the graphs have the same name")
    else:
        chosen = {f"net{n:03}": small_network(n) for n in range(seed * graphs, (seed + 1) * graphs)}
    root = out or data_root()
    recordings = (
        record_families(root, graphs, configs, seed, target)
        if families
        else record_collection(
            chosen, root, configs=configs, seconds=seconds, seed=seed, target=target
        )
    )
    for path, result in recordings:
        text = (
            f"{path}: best {result.best_ms:.3f} ms, worst {result.worst_over_best:.1f} times that, "
            f"noise {result.noise:.1%}"
        )
        emit({"file": str(path), **result._asdict()}, as_json, text)


def train(
    out: Annotated[Path, typer.Option(help="The folder for the model.")],
    data: Data = _SHIPPED,
    collection: Collection = None,
    steps: Annotated[
        int | None, typer.Option(help="Training steps. Default: one pass, and at least 1000.")
    ] = None,
    batch: Annotated[int, typer.Option(help="Configurations in a step.")] = 64,
    width: Annotated[int, typer.Option(help="The size of a node's state.")] = 32,
    layers: Annotated[int, typer.Option(help="Rounds of message passing.")] = 2,
    threshold: Annotated[int, typer.Option(help="The most nodes in a segment.")] = 1000,
    members: Annotated[int, typer.Option(help="Networks in the ensemble.")] = 1,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train a cost model on the train split. Run it again to resume."""
    from relay_gym.agents import cost_model
    from relay_gym.agents.cost_model.checkpoint import CHECKPOINT
    from relay_gym.agents.cost_model.model import claim_model
    from relay_gym.agents.cost_model.training import can_be_ranked, for_one_pass
    from relay_gym.benchmarks.tpugraphs import find_files

    settings = cost_model.Settings(
        width=width,
        layers=layers,
        threshold=threshold,
        steps=cost_model.Settings.steps if steps is None else steps,
        batch=batch,
        members=members,
        seed=seed,
    )
    files = find_files(data, collection)
    training, checkpoint = _prefer(files, "train"), out / CHECKPOINT
    if steps is None:
        settings = for_one_pass(settings, training)
    with claim_model(out), gentle_stop() as stop:
        with progress("training", settings.steps) as update:
            model = cost_model.fit(
                training,
                settings,
                device,
                lambda n, loss: update(n, f"{loss=:.3f}"),
                stop,
                checkpoint,
            )
        model.save(out)
        if stop():
            say(f"The model after {model.settings.steps} steps is in {out}.")
        else:
            checkpoint.unlink(missing_ok=True)
    unseen = [file for file in files if file.split == "valid" and file not in training]
    valid = [file for file in unseen if model.fits(graph := file.load()) and can_be_ranked(graph)]
    summary = {"model": str(out), "train_graphs": len(training), "valid_graphs": len(valid)}
    results = list(cost_model.evaluate(model, valid, _EVALUATED_CONFIGS)) if valid else []
    emit({**summary, **(cost_model.mean_metrics(results) if results else {})}, as_json)


def evaluate(
    model: Annotated[Path, typer.Argument(help="The folder that `tpugraphs train` wrote.")],
    data: Data = _SHIPPED,
    collection: Collection = None,
    split: Annotated[str | None, typer.Option(help="Default: valid, if there is one.")] = None,
    max_configs: Annotated[
        int, typer.Option(help="Sample at most this many configurations of a graph.")
    ] = _EVALUATED_CONFIGS,
    rows: Annotated[
        Path | None,
        typer.Option(help="The paper's JSON file of each graph's rows, in place of a sample."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="The PNG. Default: MODEL/eval.png.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Judge a cost model, and draw a plot.

    Prints tau, slowdown@1/5/10 (with --rows, @1/10/100) and ordered-pair accuracy.
    """
    from relay_gym.agents import cost_model
    from relay_gym.agents.cost_model.evaluation import evaluate_rows, is_plot
    from relay_gym.benchmarks.tpugraphs import GraphFile, find_files
    from relay_gym.benchmarks.tpugraphs.rows import read_rows

    loaded = cost_model.CostModel.load(model, device)
    plot, usual = plot or model / "eval.png", model / "eval.png"
    # The first release signed its plots as Matplotlib does.
    is_older_plot = begins_with(rb"\x89PNG.{37}Software\0Matplotlib")
    claim_file(plot, lambda path: is_plot(path) or (path == usual and is_older_plot(path)))
    files = find_files(data, collection, split)
    files = [file for file in files if file.collection in loaded.collections] or files
    if rows:
        evaluations = evaluate_rows(loaded, files, read_rows(rows))
    else:
        evaluations = cost_model.evaluate(loaded, _prefer(files, "valid"), max_configs)

    def show(fields: dict[str, object], metrics: dict[str, float], label: str) -> None:
        cells = [f"{value:{len(name)}.4f}" for name, value in metrics.items()]
        emit({**fields, **metrics}, as_json, "  ".join([*cells, label]))

    results: list[cost_model.Evaluation] = []
    for result in evaluations:
        if not results and not as_json:
            print(*result.metrics, "file", sep="  ")
        results.append(result)
        file = GraphFile.at(result.path)
        show({**_place(file), "configs": len(result.scores)}, result.metrics, _label(file))
    show({"graphs": len(results)}, cost_model.mean_metrics(results), f"mean of {len(results)}")
    cost_model.plot(results, plot)
    say(f"wrote {plot}")


def predict(
    model: Annotated[Path, typer.Argument(help="The folder that `tpugraphs train` wrote.")],
    data: Data = _SHIPPED,
    out: Annotated[Path, typer.Option(help="The CSV file.")] = Path("submission.csv"),
    more: Annotated[
        list[Path] | None,
        typer.Option("--model", metavar="DIR", help="A further model, for other collections."),
    ] = None,
    collection: Collection = None,
    split: Annotated[str | None, typer.Option(help="Default: test, if there is one.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a cost model's rankings as Kaggle's CSV."""
    from relay_gym.agents import cost_model
    from relay_gym.benchmarks.tpugraphs import find_files

    claim_file(out, is_noted)
    models = [cost_model.CostModel.load(folder, device) for folder in [model, *(more or [])]]
    files = _prefer(find_files(data, collection, split), "test")
    with progress("ranking", len(files)) as update:
        count = cost_model.write_submission(models, files, out, lambda n: update(n, f"{n} graphs"))
    note(out)
    emit({"file": str(out), "graphs": count}, as_json, f"wrote {count} rankings to {out}")


def _prefer(files: list[GraphFile], split: str) -> list[GraphFile]:
    return [file for file in files if file.split == split] or files


def _place(file: GraphFile) -> dict[str, object]:
    return {"file": str(file.path), "collection": file.collection, "split": file.split}


def _label(file: GraphFile) -> str:
    return f"{file.collection}/{file.split}/{file.name}" if file.collection else str(file.path)
