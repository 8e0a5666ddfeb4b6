"""The frozen `report.json` of each kind."""

from pathlib import Path

from qcompiler.job.reporting import together, write_report
from qcompiler.report.comparison import Comparison
from qcompiler.report.details import DetailedReport, DetailedTraining
from qcompiler.report.frontier import Sweep
from qcompiler.report.pruning import PruningReport

FIXTURES = Path(__file__).parent / "fixtures" / "reports"
RECORDS = {
    "quantization": DetailedReport,
    "comparison": Comparison,
    "pruning": PruningReport,
    "training": DetailedTraining,
    "sweep": Sweep,
}


def frozen(kind):
    return RECORDS[kind].model_validate_json((FIXTURES / f"{kind}_v1.json").read_text())


def write(record, folder):
    with together(None, folder) as files:
        write_report(record, folder, files)
