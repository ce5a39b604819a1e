import sys

from benchmarks.gpu_check.command import main
from benchmarks.gpu_check.rig import Rig

sys.exit(main(Rig()))
