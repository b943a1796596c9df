"""`python -m dtensor` is the `dtensor` command."""

from dtensor.cli import main

raise SystemExit(main())
