import click
from click import shell_completion
from click.shell_completion import CompletionItem, ShellComplete

VARIABLE = "_TRACE_COMPLETE"  # by which the shell asks; click derives it from the command's name
_SHELLS = {
    "bash": shell_completion.BashComplete,
    "zsh": shell_completion.ZshComplete,
    "fish": shell_completion.FishComplete,
}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script for Tab completion in your shell.

    \b
    eval "$(trace completion bash)"     in ~/.bashrc
    eval "$(trace completion zsh)"      in ~/.zshrc, after compinit
    trace completion fish > ~/.config/fish/completions/trace.fish
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "trace", VARIABLE).source())


class _WithFallback(ShellComplete):
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """Words that click cannot complete, such as a script and its arguments, may be files."""
        if found := super().get_completions(args, incomplete):
            return found
        if args == ["rules"]:
            from ranktrace._analyzer.rules import all_rules

            rules = (rule for rule in all_rules() if rule.name.startswith(incomplete))
            return [CompletionItem(rule.name, help=rule.summary) for rule in rules]
        return [CompletionItem(incomplete, "file")] if args and incomplete[:1] != "-" else []


def prepare_to_complete() -> None:
    for shell in _SHELLS.values():
        shell_completion.add_completion_class(type(shell.__name__, (_WithFallback, shell), {}))
