import itertools
import json
import zipfile

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from relay_gym import Error, evaluate, load, parse, save, to_relay
from relay_gym.core.errors import FormatError, Notice, TypeCheckError, UsageError
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import DTYPES
from relay_gym.graph.text import UnsupportedConstruct, reader

T = "Tensor[(2, 4), float32]"


def main(body, arguments=f"%x: {T}"):
    return f"def @main({arguments}) {{\n  {body}\n}}"


PLAIN = main("%0 = nn.relu(%x); add(%0, 1f)")


@pytest.mark.parametrize(
    "text",
    [
        f'#[version = "0.0.5"]\n{PLAIN}',
        f"v0.0.4\n{PLAIN}",
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "// A comment.\r" + PLAIN.replace("\n", "\r"),
        PLAIN.replace(" ", "\xa0"),
        f"```relay\n{PLAIN}\n```",
        f"/* Comments /* nest */ too. */ {PLAIN}",
        f"type List[A] {{ Cons(A, List[A]), Nil, }}\n{PLAIN}",
        PLAIN.replace("@main", "@net"),
        PLAIN.replace("def @main", "fn "),
        f"free_var %x: {T};\n%0 = nn.relu(%x);\nadd(%0, 1f)",
        main("add(nn.relu(%x, ), 1.0, )"),
        main("nn.relu(%x) + 1f32"),
        main(f"let %x: {T} = nn.relu(%x); let %y = (let %x = 1f; %x); add(%x, %y)"),
        main("let %t = (1f, (nn.relu(%x),)); add(%t.1.0, (%t).0)"),
        main("let %f = fn (%a) { add(%a, 1f) }; %f(nn.relu(%x))"),
        main("let %y = nn.relu(%x); let %f = fn () { %y }; let %y = %x; %f() + 1f"),
        main("@f(%x) + 1f") + f"def @f(%a: {T}, Primitive=1) -> {T} {{ nn.relu(%a) }}",
        main("nn.relu(%x) + 1f", f"%x /* ty={T} span=a::b:0:0 */"),
        main("nn.relu(%x) + 1f", "%x: Tensor[(2i64, 4i64), float32]"),
        main("nn.relu(%x) + 1f", f'%x {{virtual_device=D(a=1, b=[2])}}: {T}, hash="a)"'),
    ],
)
def test_forms_give_one_graph(text):
    assert parse(text) == parse(PLAIN)


@pytest.mark.parametrize(
    "name", ["input.1", "aten::linear_0.bias", "dense/kernel:0", "gpu_0/data-0", "größe"]
)
def test_names_are_read_as_importers_make_them(name):
    graph = parse(main(f"split(%{name}, indices_or_sections=2).1", f"%{name}: {T}"))
    assert graph.inputs[0].name == name


def test_a_name_wins_over_a_field_and_tuple_arguments_are_flattened():
    graph = parse(main("(%t.0, %t.1, %t.2)", "%t: (int8, (bool,)), %t.2: float64"))
    assert [(v.name, v.dtype) for v in graph.outputs] == [
        ("t.0", "int8"),
        ("t.1.0", "bool"),
        ("t.2", "float64"),
    ]


def test_literals_have_relays_types():
    outputs = evaluate(parse("(1, -3000000000, 2i16, 1e-05f, 0.5f16, -2f64, -inff, True, 7-2*3)"))
    assert [(output.item(), output.dtype.name) for output in outputs] == [
        (1, "int32"),
        (-3000000000, "int64"),
        (2, "int16"),
        (np.float32(1e-5), "float32"),
        (0.5, "float16"),
        (-2, "float64"),
        (-np.inf, "float32"),
        (True, "bool"),
        (1, "int32"),
    ]


def test_none_and_left_out_attributes_are_the_defaults():
    spelled = 'nn.dense(%x, %x, units=None, out_dtype="void")'
    assert parse(main(spelled)) == parse(main("nn.dense(%x, %x)"))


BOX = "meta[runtime.BoxInt][0]"


@pytest.mark.parametrize(
    ("sections", "widths"), [(BOX, (2, 2)), (f"[{BOX}]", (1, 3)), (f"[1, {BOX}]", (1, 2, 1))]
)
def test_sections_without_metadata_follow_from_the_types(sections, widths):
    parts = f"({', '.join(f'Tensor[(2, {width}), float32]' for width in widths)})"
    split = f"split(%x, indices_or_sections={sections}, axis=1)"
    for body in (
        f"{split} /* ty={parts} */",
        f"let %s: {parts} = {split}; %s",
        f"fn () -> {parts} {{ {split} }}()",
    ):
        assert tuple(value.shape[1] for value in parse(main(body)).outputs) == widths


def test_sections_with_no_types_follow_from_the_uses_with_a_notice():
    with pytest.warns(Notice, match="line 2, column 8: .* it has 4"):
        graph = parse(main(f"%0 = split(%x, indices_or_sections={BOX}, axis=1); %0.2"))
    assert graph.outputs[0].shape == (2, 1)


def test_a_constant_without_values_is_one_parameter():
    constant = "meta[relay.Constant][0] /* ty=Tensor[(4), float32] */"
    with pytest.warns(Notice, match="parameters: constant_0_$"):
        graph = parse(main(f"{constant} + {constant}", "%constant_0: bool"))
    assert [value.type for value in graph.parameters] == [((4,), "float32")]


@pytest.mark.parametrize(
    ("body", "kind", "column", "cause"),
    [
        ("if (True) { %x } else { %x }", UnsupportedConstruct, 3, r"control flow \(if\)"),
        ("match (%x) { _ => %x }", UnsupportedConstruct, 3, r"control flow \(match\)"),
        ("ref(%x)", UnsupportedConstruct, 3, "a mutable reference"),
        ("@main(%x)", UnsupportedConstruct, 3, "recursion"),
        ("free_var %y: Tensor[(n, 2), bool]; %y", UnsupportedConstruct, 24, "a dynamic shape"),
        ("free_var %y: Tensor[(n), bool]; %y", UnsupportedConstruct, 24, r"a dynamic shape \(n"),
        ("free_var %y: bfloat16; %y", UnsupportedConstruct, 16, "unknown dtype 'bfloat16'"),
        ("free_var %y: List[int8]; %y", UnsupportedConstruct, 16, "the type 'List'"),
        ("dyn.reshape(%x, %x)", UnsupportedConstruct, 3, r"a dynamic shape \(dyn.reshape"),
        ("abs(nn.rleu(%x))", UnsupportedConstruct, 7, "'nn.rleu'. Did you mean 'nn.relu'"),
        ("abs(add(%x, 1))", TypeCheckError, 7, "add.*one dtype"),
        ("sum(%x, axes=[0])", TypeCheckError, 3, "Did you mean 'axis'"),
        ("let %y: int8 = %x; %y", TypeCheckError, 7, "states .*int8"),
        ("(%x,).1", TypeCheckError, 8, "a tuple of 1 has no field 1"),
        ("abs((%x, %x))", TypeCheckError, 3, "must be a tensor"),
        ("concatenate(%x, %x)", TypeCheckError, 3, "takes one tuple"),
        ("fn (%a) { %a }()", TypeCheckError, 3, "takes 1 operands"),
        ("70000f16", TypeCheckError, 3, "does not fit float16"),
        ("abs(%y)", FormatError, 7, "%y is not defined"),
        ("let %y = (let %z = %x; %z); %z", FormatError, 31, "%z is not defined"),
        ("abs(%x %x)", FormatError, 10, r"expected ',' or '\)'"),
        ("sum(%x, axis=0, axis=1)", FormatError, 19, "given twice"),
        ("free_var %y; %y", FormatError, 12, "needs a tensor type"),
        ("meta[relay.Constant][0]", FormatError, 3, "neither values nor a type"),
        (f"split(%x, indices_or_sections=[{BOX}])", FormatError, 3, "metadata, which is left out"),
        ("%x /* ty=", FormatError, 6, "never closed"),
    ],
)
def test_errors_name_the_construct_and_the_place(body, kind, column, cause):
    with pytest.raises(Error, match=f"^line 2, column {column}: .*{cause}") as caught:
        parse(main(body))
    assert type(caught.value) is kind


@pytest.mark.parametrize("text", ["", " // nothing\n", PLAIN + PLAIN, PLAIN + " %x", "a.relay"])
def test_a_text_must_be_one_program(text):
    with pytest.raises(FormatError, match="line"):
        parse(text)


def test_parse_points_to_load(tmp_path):
    with pytest.raises(UsageError, match="load"):
        parse(tmp_path)


def test_damaged_metadata_is_never_taken_for_missing_metadata():
    builder = GraphBuilder()
    text = to_relay(builder.build([builder.constant([1, 2])]))
    program, mark, _ = text.partition("#[metadata]")
    for damaged in (text[:-40], text.replace("P6G0", "AAAA"), f"{program}{mark} {{}}"):
        with pytest.raises(FormatError, match="metadata"):
            parse(damaged)


@pytest.mark.parametrize("binding", ["%{} = abs(%{});", "let %v{} = abs(%v{});"])
def test_ten_thousand_operators_need_no_recursion(binding):
    mark = "%v" if "let" in binding else "%"
    body = "\n".join(binding.format(i + 1, i) for i in range(10_000)) + f"{mark}10000"
    graph = parse(main(body, f"{mark}0: {T}"))
    assert len(graph.nodes) == 10_000
    assert parse(to_relay(graph)) == graph


def doubling(first, step, last):
    return main(f"%0 = {first};" + "".join(step.format(i + 1, i) for i in range(80)) + last)


@pytest.mark.parametrize(
    "text",
    [
        main("abs(" * 5000 + "%x" + ")" * 5000),
        main("fn () {" * 5000),
        main("%x" + " + %x" * 5000),
        main("sum(%x, axis=" + "[" * 5000),
        main("%x", "%x: " + "(" * 5000),
        "".join(f"def @f{i}() {{ @f{i + 1}() }}" for i in range(500)) + "@f0()",
        doubling("%x", "%{0} = (%{1}, %{1});", "%80"),
        doubling("fn (%a) { abs(%a) }", "%{0} = fn (%a) {{ %{1}(%{1}(%a)) }};", "%30(%x)"),
        doubling("fn (%a) { %a }", "%{0} = fn (%a) {{ %{1}(%{1}(%a)) }};", "%30(%x)"),
    ],
    ids=itertools.count(),
)
def test_depth_and_blow_up_meet_a_limit(text, monkeypatch):
    monkeypatch.setattr(reader, "MAX_STEPS", 20_000)
    monkeypatch.setattr(reader, "MAX_OPERATORS", 1000)
    with pytest.raises(FormatError, match="limited to"):
        parse(text)


def test_nesting_just_below_the_limit_is_read():
    assert len(parse(main("abs(" * 98 + "%x" + ")" * 98)).nodes) == 98


def test_a_text_past_the_size_limit_is_refused_unread():
    with pytest.raises(FormatError, match="limit of 32 MB"):
        parse("(" * (reader.MAX_PROGRAM + 1))


@pytest.mark.parametrize("generator", ["constrained", "graphfuzz", "random"])
def test_generated_graphs_round_trip(generator):
    for sample in itertools.islice(generate(generator), 40):
        text = to_relay(sample.graph)
        if sample.error:
            with pytest.raises(TypeCheckError):
                parse(text)
        else:
            assert parse(text) == sample.graph
            assert to_relay(parse(text)) == text


@hypothesis.given(
    st.lists(st.text(min_size=1) | st.sampled_from(["a.0", "a_0", "fn", "*/"]), unique=True),
    st.sampled_from(DTYPES),
    st.binary(min_size=8, max_size=8),
)
def test_any_name_and_any_scalar_round_trip(names, dtype, content):
    builder = GraphBuilder()
    leaves = [[builder.input, builder.parameter][i % 2](n, ()) for i, n in enumerate(names)]
    scalar = content[0] > 127 if dtype == "bool" else np.frombuffer(content, dtype)[0]
    graph = builder.build([*leaves, builder.constant(scalar, dtype)])
    assert parse(to_relay(graph)).content_hash == graph.content_hash


def weighted(data=(1, 2, 3)):
    builder = GraphBuilder()
    weights = [builder.parameter("file/w", (3,), data=data), builder.parameter("unset", (3,))]
    builder.call("concatenate", builder.input("x", (1,)), *weights)
    return builder.build()


def test_save_keeps_the_weights_and_leaves_no_stale_ones(tmp_path):
    path = tmp_path / "new" / "model.relay"
    for graph, files in ((weighted(), 2), (weighted(None), 1)):
        save(graph, path)
        assert load(path).content_hash == graph.content_hash
        assert len(list(path.parent.iterdir())) == files


def test_weights_that_do_not_fit_are_refused(tmp_path):
    path, beside = tmp_path / "model.relay", tmp_path / "model.relay.npz"
    save(weighted(), path)
    path.write_text(path.read_text().replace("(3)", "(4)"))
    with pytest.raises(FormatError, match=r"Tensor\[\(3\), float32\] for file/w"):
        load(path)
    beside.write_bytes(beside.read_bytes()[:100])
    with pytest.raises(FormatError, match="not a whole file of weights"):
        load(path)
    with zipfile.ZipFile(beside, "w") as archive:
        archive.writestr("index.json", json.dumps({"format": "relay-gym weights", "version": 2}))
    with pytest.raises(FormatError, match="'version': 2"):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_files_load_in_any_usual_encoding(tmp_path, encoding):
    path = tmp_path / "model.relay"
    path.write_text(f"// Größe\n{PLAIN}", encoding, newline="\r\n")
    assert load(path) == parse(PLAIN)
    path.write_text(main("%y"), encoding)
    with pytest.raises(FormatError, match=r"model\.relay, line 2, column 3"):
        load(path)


@pytest.mark.parametrize("operation", ["exp(%x)", "%x + %x"])
def test_a_text_with_too_many_operators_is_not_read_to_its_end(operation, monkeypatch):
    monkeypatch.setattr("relay_gym.graph.text.grammar.MAX_OPERATORS", 100)
    lines = "".join(f"%{n} = {operation};\n" for n in range(1000))
    with pytest.raises(FormatError, match=r"line 102.*limited to 100 operators"):
        parse(f"def @main(%x: Tensor[(2), float32]) {{\n{lines} not Relay")
