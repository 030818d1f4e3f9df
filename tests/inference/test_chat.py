"""`lorapipe chat`, from a pipe and in a terminal."""

import os
import sys

import pexpect
import psutil

from lorapipe.core.escaping import printable
from lorapipe.distributed.processes import is_alive
from tests.support.oracle import load_model
from tests.support.replies import GREEDY, printed, run_command, stock_replies
from tests.support.runs import write_config
from tests.support.tiny import byte_tokenizer, save_tiny_model


def test_a_piped_conversation_gets_stock_replies_and_obeys_its_commands(llama, adapter, tmp_path):
    tokenizer, expected = byte_tokenizer(), []

    def ask(model, messages, question):
        messages = [*messages, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected.append(tokenizer.decode(stock_replies(model, [prompt])[0], skip_special_tokens=True))
        return [*messages, {"role": "assistant", "content": expected[-1]}]

    base, adapted = load_model(llama), load_model(llama, adapter)
    ask(base, ask(adapted, [], "Why?"), "/etc/hosts?")
    ask(adapted, [{"role": "system", "content": "Be brief."}], "Why?")
    lines = ["Why?", "", "/base", "y" * 600, "/etc/hosts?", "/rest", "/reset", "/adapter", "/system Be brief.", "Why?"]
    config = {"model": llama, "pipeline_stages": 2, "sampling": GREEDY}
    run = run_command(tmp_path, "chat", config, "--adapter", adapter, stdin="\n".join(lines))
    assert printed(run) == "".join(f"{printable(reply)}\n" for reply in expected)
    assert "That was not sent: the prompt leaves no room" in run.output
    assert "There is no command /rest" in run.output


def test_in_a_terminal_ctrl_c_stops_the_reply_and_ctrl_d_leaves_no_rank(tmp_path):
    # This model's tokenizer has a stop token that it cannot write, so a reply goes on.
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=10**6)
    sampling = {"max_new_tokens": 10**5, "temperature": 0}
    config = write_config(tmp_path / "config.toml", {"model": model, "pipeline_stages": 2, "sampling": sampling})
    variables = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(tmp_path)}
    arguments = ["-m", "lorapipe", "chat", "--config", str(config)]
    with pexpect.spawn(sys.executable, arguments, env=os.environ | variables, timeout=200) as terminal:
        terminal.expect_exact("base> ")
        ranks = psutil.Process(terminal.pid).children()
        for _ in range(2):
            terminal.sendline("Why?")
            terminal.expect(rb"(?s).{60}")
            terminal.sendintr()
            terminal.expect_exact("[stopped]")
            terminal.expect_exact("base> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0, terminal.before
    assert len(ranks) == 2
    assert not any(map(is_alive, ranks))
