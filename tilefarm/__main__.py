import sys

from tilefarm.tuner.cli import main

sys.exit(main())
