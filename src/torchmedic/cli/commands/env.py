def command() -> None:
    """Show the machine, the versions and the settings that affect a measurement."""
    from torchmedic.commands.env import inspect_machine
    from torchmedic.engine.session import Session
    from torchmedic.engine.settings import parse_settings
    from torchmedic.report.assemble import view_of
    from torchmedic.report.terminal import show

    with Session("env", parse_settings()) as session:
        inspect_machine(session)
    show(view_of(session.run))
