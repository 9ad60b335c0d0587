import sys

from dbgext.cli.main import main

sys.exit(main())
