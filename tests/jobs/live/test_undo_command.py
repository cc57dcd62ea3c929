import shlex

from jobs.__main__ import main
from tests.helpers import report_of


def test_the_printed_command_undoes_a_run_whatever_its_folder_is_called(live, engine):
    command = report_of(live('it\'s "my" $(run); é*'))["commands"]["Undo this run"]
    assert not engine.holds(engine.loaded)
    assert main([*shlex.split(command)[1:], f"--out={engine.place['share_dir'].with_name('undo')}"]) == 0
    assert engine.holds(engine.loaded)
