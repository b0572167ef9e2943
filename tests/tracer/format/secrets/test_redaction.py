import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrace._tracer.format.secrets.redaction import Secrets, matches_redacted, reveal
from ranktrace._tracer.launch.supervisor.command import short_name

SECRET = "Zq81mVx0Tt4LpW7c"
SHAPED = "hf_" + "aB3" * 11

# Each line is a command, and % is where a secret stands.
WITH_SECRETS = r"""
train.py --token %
train.py --hf-token=% --lr 3
train.py --wandb_api_key % --steps 5
train.py -password % next
train.py --apiKey %
train.py --key %
train.py --use_auth_token %
train.py --my-service-token %
env HF_TOKEN=% python train.py
env PGPASSWORD=% AWS_SECRET_ACCESS_KEY=% DB_PASS=% API_KEY_2=% python train.py
train.py +logger.wandb.api_key=% model.depth=3
srun --export=ALL,HF_TOKEN=%,DEBUG=1 train.py
train.py --data https://me:%@example.com/set.tar
train.py --cache=redis://:%@localhost:6379/0
train.py --repo https://%%@example.com/a.git
train.py 'https://example.com/set?part=1&token=%&x=2'
train.py 'https://example.com/set?X-Amz-Signature=%'
bash -c 'TOKEN=% python train.py --lr 3'
bash -c 'export WANDB_API_KEY="%"; python train.py --password '"'%'"' && echo done'
bash -c 'wandb login %% && python train.py'
bash -c 'curl -u me:% example.com | python train.py'
train.py --config '{"hub": {"token": "%", "private": true}, "lr": 3}'
bash -c 'python train.py --config "{\"api_key\": \"%\"}"'
train.py --config '{password: %, lr: 3}'
train.py --header 'Authorization: Bearer %'
train.py --header 'Authorization: Basic %'
train.py --header 'X-Api-Key: %'
train.py ghp_%% sk-proj-%% hf_%%
train.py eyJ%.eyJ%.%
train.py % --secret %
"""
HARMLESS = r"""
train.py --max-tokens 512 --tokenizer gpt2 --pad-token '<pad>' --key-dim 64 --eos_token endoftext
train.py --pad-token --mask-token '[MASK]' --bos-token-id 50256 --tokens-per-batch 1000000000
train.py --text-key input_ids --metric-key eval_loss --key layer1.weight --cache-key v2
train.py --use-auth-token --lr 3 --use_auth_token True --token none --num-pass 2 --pass forward
train.py --token-file /run/secrets/hf --credentials ~/gcp.json --secret-name training-2024
train.py --placeholder-token '<cat-toy>' --initializer_token photography --token-dropout 0.1
train.py --revision 3f786850e387550fdab836ed7e6dc881de23001b --author someone123 --monkey banana42
env TOKENIZERS_PARALLELISM=false PWD=/home/me SSH_AUTH_SOCK=/tmp/ssh-a1/agent.5 python train.py
bash -c 'python train.py --token $HF_TOKEN --password "${PW}" --key $(cat key)'
torchrun --rdzv-endpoint=tcp://head:29500/a@b train.py --out runs/task-specific-finetuning-2024
train.py --config '{"pad_token": "</s>", "max_new_tokens": 20, "keys": ["a"]}' git@example.com:a/b
train.py --about 'Basic ResNet50 block' --model hf_LlamaForSequenceClassification
train.py abfss://training-data-container@acct.example.com/set docker://ubuntu:22.04@sha256:0a1b
env K8S_SECRET_NAMESPACE=ml-training AWS_SECRET_REGION=us-east-1 python /home/ml-training/t.py
"""


@pytest.mark.parametrize("line", WITH_SECRETS.strip().splitlines())
def test_a_secret_is_hidden_and_nothing_else(line):
    words, secrets = shlex.split(line.replace("%", SECRET)), Secrets()
    hidden = secrets.hide_command(words)
    assert SECRET not in "".join(hidden)
    assert {value.replace(SECRET, "") for value in secrets.values.values()} <= {
        *("", "ghp_", "sk-proj-", "hf_", "eyJ.eyJ.")
    }
    assert [reveal(word, secrets.values) for word in hidden] == words
    assert Secrets().hide_command(hidden) == hidden
    assert matches_redacted(hidden, words)
    assert not matches_redacted(hidden, [*words[:-1], ""])


@pytest.mark.parametrize("line", HARMLESS.strip().splitlines())
def test_other_words_stay(line):
    assert Secrets().hide_command(shlex.split(line)) == shlex.split(line)


def test_a_common_password_is_hidden_only_where_it_is_named():
    secrets = Secrets()
    hidden = secrets.hide_command(["train.py", "--password", "train", "--db-pass=a b", "train"])
    assert hidden == [
        *("train.py", "--password", "REDACTED_PASSWORD", "--db-pass=REDACTED_DB_PASS", "train")
    ]
    assert secrets.hide("cannot train") == "cannot train"


def test_messages_lose_the_environments_secrets_however_they_are_quoted():
    secrets, password = Secrets(), 'p@ss/w"ord1'
    secrets.learn(
        [], {"DB_PASSWORD": password, "URL": f"db://me:{SECRET}@host", "USER": "someone1"}
    )
    said = f"{password} {json.dumps(password)} p%40ss%2Fw%22ord1 x{SECRET}y {SHAPED} someone1"
    assert secrets.hide(said) == (
        'REDACTED_DB_PASSWORD "REDACTED_DB_PASSWORD_2" REDACTED_DB_PASSWORD_3 '
        "xREDACTED_PASSWORDy REDACTED_TOKEN someone1"
    )
    assert secrets.hide("['a', '--token', 'abc']") == "['a', '--token', 'REDACTED_TOKEN_2']"
    harmless = "Unexpected token: identifier. Missing key(s): 'a.b'; key='weight', pad_token=None"
    assert secrets.hide(harmless) == harmless


def test_source_keeps_its_code():
    code = "token = next(tokens)\nlogin(token=args.token)\nurl = f'https://{me}:{word}@host'\n"
    assert Secrets().hide_in_code(f"{code}use('{SHAPED}')") == f"{code}use('REDACTED_TOKEN')"


def test_the_runs_name_holds_no_secret():
    assert (
        short_name(["sh", "-c", f"TOKEN={SECRET} python a.py"]) == "TOKEN_REDACTED_TOKEN_python_a"
    )


PIECES = ["--token", "password=", "://a:", "@", " ", '"', "'", ",", "\\", "é", "X", SECRET, SHAPED]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), max_size=5))
def test_any_command_can_be_restored(words):
    secrets = Secrets()
    hidden = secrets.hide_command(words)
    assert [reveal(word, secrets.values) for word in hidden] == words
