import sys

from tools.tpu import main

sys.exit(main())
