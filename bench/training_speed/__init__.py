import sys
from pathlib import Path

# The jobs run the example's own code.
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
