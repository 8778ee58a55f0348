"""`python -m mptjax`."""

from mptjax.cli.app import main

raise SystemExit(main())
