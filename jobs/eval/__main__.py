from jobs.eval.settings import EvalSettings
from shared.cli import main

raise SystemExit(main(EvalSettings))
