import sys

from torchext.cli import main

sys.exit(main())
