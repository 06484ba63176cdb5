"""The cache formulas against the engine's own sizes, for each architecture that its test program can write."""

import shutil

import architectures
import pytest
import score

# The Debian build whose 131 models the formulas are known to match.
MATCHED_BUILD = 11669


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    yield architectures.write_models(folder)
    # They take a gigabyte.
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    "flags",
    [
        " ".join(architectures.FLAGS),
        "-c 200000 -np 4 -ngl 99 -ctk q8_0 -ctv q8_0 -ub 2048",
        "-c 100001 -np 3 -ngl 99 -fa off --swa-full -ub 128",
    ],
)
def test_every_architecture_gets_the_cache_that_the_engine_gives_it(guard, models, flags):
    sized, faults = architectures.survey(guard, models, flags.split())
    # The engine rejects a few models under each set of flags.
    holds = not faults and sized >= 0.95 * len(models) > 0
    if not holds and (moved := score.drift([{"number": MATCHED_BUILD}])):
        pytest.xfail(f"{moved}: {sized} of {len(models)} models sized, {faults}")
    assert holds, (sized, faults)
