"""The verdict on what is generated passes right graphs, and fails each kind of damage. Nothing is built here."""

import dataclasses
import functools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.cache.entries import Store
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data.user_data import UserData
from pipeline.graph.edit import Editor
from pipeline.graph.execution import cpu
from pipeline.graph.files.normalize import load_normalized
from pipeline.parts import fixed_cache_graphs
from pipeline.runtime.generation.cpu_runner import CpuStepRunner
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.sources.source_model import OnnxFile
from pipeline.verify.generation import labels, reference, samples
from pipeline.verify.generation.comparison import GenerationComparator
from pipeline.verify.generation.reference import ReferenceIndex, ReferenceSample
from pipeline.verify.generation.source import GenerativeSource, ReferenceSpec
from pipeline.verify.generation.stage import OnCpu
from pipeline.verify.metrics.tensor_errors import TOLERANCES
from tests import decoders

MAX_LENGTH, NEW_TOKENS = 150, 6


class Model:
    """Holds a tiny model's fixed-cache graphs and its reference."""

    def __init__(self, folder, models):
        paths = decoders.save(folder, models)
        given = {name: OnnxFile.at(path, files.sha256_of(path), {}) for name, path in paths.items()}
        self.context = SimpleNamespace(store=Store(folder / "store"), progress=lambda *update: None)
        spec = fixed_cache_graphs.FixedCacheSpec(
            given["decoder"],
            given.get("encoder"),
            MAX_LENGTH,
            4,
            max_encoder_length=40,
            encoder_shapes={},
            precision="fp32",
        )
        self.graphs = fixed_cache_graphs.get_or_create(spec, self.context)
        source = GenerativeSource(
            decoder=spec.decoder,
            decoder_inputs=self.graphs.source_inputs,
            encoder=spec.encoder,
            encoder_inputs=self.graphs.inputs.get("encoder", ()),
            layout=self.graphs.layout,
            processor=None,
        )
        options = GenerationOptions(max_new_tokens=NEW_TOKENS, decoder_start_token_id=1, suppress_tokens=(5, 6))
        self.spec = ReferenceSpec(source, options, data=None, count=8, seed=0)
        self.reference = reference.get_or_create(self.spec, self.context)

    def check(self, *, edit=None, around=None, tolerance=TOLERANCES["fp16"], texts=None):
        """Returns the verdict on the graphs, after `edit(decoder)` or with each call made by `around(run, feeds)`."""
        decoder = load_normalized(self.graphs.path("decoder"))
        if edit:
            edit(decoder)
        encoder = self.graphs.path("encoder" if self.spec.source.encoder else "sampler")
        with cpu.open_model(decoder) as run, cpu.open_file(encoder) as run_encoder:
            runner = CpuStepRunner(
                self.graphs.layout,
                functools.partial(around, run) if around else run,
                run_encoder if self.spec.source.encoder else None,
            )
            return GenerationComparator(self.reference, tolerance, texts).check(OnCpu(runner))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("llama"), decoders.llama())


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("t5"), decoders.t5())


def with_logits(change):
    """Returns an `around` whose logits are changed, and whose next token follows them."""

    def around(run, feeds):
        outputs = run(feeds)
        logits = change(outputs["logits"].copy())
        return outputs | {"logits": logits, "next_token": np.where(feeds["suppressed"], -np.inf, logits).argmax(1)}

    return around


def test_right_graphs_pass_at_the_limits_of_fp32(llama, t5):
    for model in (llama, t5):
        check = model.check(tolerance=TOLERANCES["fp32"])
        assert check.status == "passed", check.reason
        assert check.summary == "same token at 24 of 24 steps; 4 of 4 outputs identical, word error rate 0.0%"
        sequences = model.reference.index.sequences
        assert max(len(sequence.prompt + sequence.tokens) for sequence in sequences) == MAX_LENGTH
        assert not {5, 6} & {token for sequence in model.reference.generated for token in sequence.tokens}


def write_values_one_place_early(decoder):
    editor = Editor(decoder)
    node = [node for node in decoder.graph if node.op_type == "TensorScatter"][-1]
    earlier = editor.add("Sub", [node.inputs[2], editor.constant(np.array(1), "one")], node)
    node.replace_input_with(2, editor.add("Abs", [earlier], node))


def let_tokens_see_ahead(decoder):
    editor = Editor(decoder)
    node = next(node for node in decoder.graph if node.op_type == "Attention")
    node.replace_input_with(3, editor.add("Equal", [node.inputs[3], node.inputs[3]], node))


def shift_rotary_tables_from(position):
    def edit(decoder):
        tables = [value for value in decoder.graph.initializers.values() if value.shape == [MAX_LENGTH, decoders.WIDTH]]
        assert tables
        for value in tables:
            table = value.const_value.numpy().copy()
            table[position:] = table[position - 1 : -1].copy()
            value.const_value = Editor(decoder).constant(table, "shifted").const_value

    return edit


@pytest.mark.parametrize(
    ("edit", "place"),
    [
        (write_values_one_place_early, "random prompt"),
        (let_tokens_see_ahead, "random prompt"),
        (shift_rotary_tables_from(3), "random prompt"),
        (shift_rotary_tables_from(64), "a made-up prompt of 67 tokens"),
        (shift_rotary_tables_from(140), "a made-up prompt of 146 tokens"),
    ],
)
def test_damage_to_a_cache_position_a_mask_or_a_rotary_offset_fails(llama, edit, place):
    check = llama.check(edit=edit)
    assert check.status == "failed"
    assert place in check.reason


def test_rows_that_share_one_position_fail(llama):
    check = llama.check(
        around=lambda run, feeds: run(feeds | {"position": np.full_like(feeds["position"], feeds["position"][0])})
    )
    assert check.status == "failed"


def test_an_encoders_padding_that_is_not_masked_fails(t5):
    check = t5.check(around=lambda run, feeds: run(feeds | {"encoder_mask": np.ones_like(feeds["encoder_mask"])}))
    assert check.status == "failed"


def test_a_step_that_does_not_advance_fails_although_teacher_forcing_is_right(llama):
    check = llama.check(around=lambda run, feeds: run(feeds) | {"next_position": feeds["position"]})
    assert (check.status, check.agreement) == ("failed", 1)
    assert "generating freely" in check.reason


def test_a_near_tie_changes_the_text_and_passes_but_a_clear_change_fails(llama):
    logits = np.concatenate([llama.reference.logits(number) for number in range(4)])
    logits[:, [5, 6]] = -np.inf
    ranked = np.sort(logits, axis=1)
    closest = np.argmin(ranked[:, -1] - ranked[:, -2])
    best, second = np.argsort(logits[closest])[[-1, -2]]

    def swap(rows):
        for row in rows:
            if abs(row[best] - logits[closest, best]) + abs(row[second] - logits[closest, second]) < 1e-4:
                row[[best, second]] = row[[second, best]]
        return rows

    check = llama.check(around=with_logits(swap))
    assert check.status == "passed", check.reason
    assert (check.generation.same_tokens, check.generation.near_ties) == (23, 1)
    assert [text.identical for text in check.generation.texts].count(False) == 1
    assert check.generation.word_error_rate > 0
    no_ties = dataclasses.replace(TOLERANCES["fp16"], tie=0)
    assert llama.check(around=with_logits(swap), tolerance=no_ties).limit == "min_agreement"
    assert (
        llama.check(around=with_logits(swap), tolerance=dataclasses.replace(TOLERANCES["int8"], tie=0)).status
        == "passed"
    )


def test_an_offset_of_all_logits_is_no_error_but_nan_is(llama):
    assert llama.check(around=with_logits(lambda logits: logits - 100)).status == "passed"
    assert "NaN" in llama.check(around=with_logits(lambda logits: logits * np.nan)).reason


def test_labels_score_both_sides_and_a_drop_can_fail(llama):
    texts = tuple(" ".join(map(str, sequence.tokens)) for sequence in llama.reference.generated)
    loose = dataclasses.replace(TOLERANCES["int8"], max_error=99, rms_error=99, min_agreement=None, max_drop=0.1)
    (score,) = llama.check(tolerance=loose, texts=texts).scores
    assert (score.source, score.found) == (1, 1)
    assert llama.check(around=with_logits(lambda logits: -logits), tolerance=loose, texts=texts).limit == "max_drop"


def drawn(model, name, **changes):
    spec = dataclasses.replace(model.spec, data=UserData.at(Path(name)), **changes)
    return [sample.prompts[0].tokens for sample in samples.draw(spec)[0]]


def test_token_ids_are_read_from_lines_and_from_padded_arrays(llama):
    Path("ids.jsonl").write_text('\ufeff{"input_ids": [1, 2, 3]}\r\n\r\n[4]\r\n', encoding="utf-8")
    np.savez("ids.npz", input_ids=[[1, 2, 3], [0, 0, 4]], attention_mask=[[1, 1, 1], [0, 0, 1]])
    assert drawn(llama, "ids.jsonl") == drawn(llama, "ids.npz") == [(1, 2, 3), (4,)]
    assert sorted(drawn(llama, "ids.npz", half=0) + drawn(llama, "ids.npz", half=1)) == [(1, 2, 3), (4,)]


@pytest.mark.parametrize(
    ("line", "problem"),
    [([1] * MAX_LENGTH, "leaves no room"), ([500], "not in the model's vocabulary"), ("text", "neither")],
)
def test_a_sample_that_does_not_fit_is_named_by_its_line(llama, line, problem):
    Path("ids.jsonl").write_text(f"[1]\n{json.dumps(line)}\n", encoding="utf-8")
    with pytest.raises(InputError, match=f"line 2 of .*{problem}"):
        drawn(llama, "ids.jsonl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in_order.txt", "\ufeffOne, two.\r\nskipped\r\nThree\r\n"),
        ("plain.csv", 'B.WAV,Three\nclips\\sub\\a.wav,"One, two."\n'),
        ("header.csv", "transcript;file_name\nThree;b.wav\nOne, two.;a.wav\n"),
        ("stems.tsv", "sub/a\tOne, two.\nb\tThree\n"),
        ("lines.jsonl", '{"audio": "b.wav", "text": "Three"}\n{"audio": "sub/a.wav", "text": "One, two."}\n'),
    ],
)
def test_labels_are_matched_by_name_or_by_order(name, content):
    index = ReferenceIndex((), (ReferenceSample(0, "", "sub/a.wav"), ReferenceSample(2, "", "b.wav")), total=3)
    Path(name).write_text(content, encoding="utf-8", newline="")
    assert labels.labels_for(Path(name), index) == ["One, two.", "Three"]
    with pytest.raises(InputError, match="texts for"):
        labels.labels_for(Path(name), ReferenceIndex((), (ReferenceSample(0, "", "c.wav"),), total=1))
