import ast

import pytest

from tests.mutants.table import ROOT, SOURCE, mutants


@pytest.mark.parametrize("mutant", mutants(), ids=lambda mutant: mutant.step)
def test_each_edit_still_changes_the_code_and_names_a_test(mutant):
    before = ast.parse((ROOT / SOURCE / mutant.file).read_text())

    assert ast.dump(ast.parse(mutant.edited_source())) != ast.dump(before)
    path, _, test = mutant.test.partition("::")
    assert f"def {test.partition('[')[0]}(" in (ROOT / path).read_text()
