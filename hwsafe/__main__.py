import sys

from hwsafe.cli import main

sys.exit(main())
