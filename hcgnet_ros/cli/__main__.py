"""Entry point of `python -m hcgnet_ros.cli`."""

import sys

from hcgnet_ros.cli.main import main

sys.exit(main())
