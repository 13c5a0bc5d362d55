import re

from drypoint import _demo


def test_the_demo_agrees_with_eager(capsys):
    _demo.main()
    assert float(re.search(r"largest error is (\S+)", capsys.readouterr().out)[1]) < 1e-4
