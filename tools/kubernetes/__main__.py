import sys

from tools.kubernetes import main

sys.exit(main())
