import pytest

from imgprobe import masking
from imgprobe.findings import Finding
from imgprobe.report.destination import Reporting

X = "made" + "Up42value"
SECRET_NAMES = """WANDB_KEY PGPASSWORD GITHUB_PAT GH_PAT DB_PASS HF_TOKEN MYSQL_PWD SSHPASS NGC_APIKEY AWS_ACCESS_KEY_ID
AWS_SECRET_ACCESS_KEY DOCKER_AUTH_CONFIG NGROK_AUTHTOKEN TOKEN_2 --hf-token _authToken clientSecret"""
SETTINGS = """TOKENIZERS_PARALLELISM=false MAX_TOKENS=100000 PWD=/Work/x PATH=/usr/bin HF_TOKEN_PATH=Token.txt
GPG_KEY=A035C8 SSH_AUTH_SOCK=/tmp/A eos_token=endoftext HF_HUB_DISABLE_IMPLICIT_TOKEN=1 BYPASS=always HF_TOKEN=
NUM_KEY_VALUE_HEADS=1024 GOOGLE_APPLICATION_CREDENTIALS=/run/secrets/gcp.json HF_TOKEN=$HF_TOKEN key=layers.0.weight"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_name_for_a_secret(name):
    assert masking.is_secret(name, X)
    assert masking.mask(f"got {X}.", {name: X}) == "got ****."


@pytest.mark.parametrize("pair", SETTINGS.split())
def test_a_setting_is_no_secret(pair):
    assert not masking.is_secret(*pair.split("="))
    assert masking.mask(pair, {}) == pair


@pytest.mark.parametrize(
    "line",
    [
        "wandb login --relogin {}",
        "curl -fsSL -u {} http://localhost/a",
        "python train.py --hf-token={} --lr=1",
        "python train.py --lr 1 --api_key {}",
        '["python", "a.py", "--hf-token", "{}"]',
        "docker run --env=DB_PASS={} x",
        "sh -c 'PGPASSWORD={} psql'",
        "http://localhost/a.whl?v=1&private_token={}&x=2",
        "http://localhost/a?sv=1&sig={}",
        "curl -H 'PRIVATE-TOKEN: {}' x",
        "curl -H 'Authorization: Bearer {}' x",
        "echo {} | docker login --password-stdin",
        "sshpass -p {} ssh x",
        "aws configure set aws_secret_access_key {}",
        "echo 'machine a login b password {}' > ~/.netrc",
        """python -c 'login(token="{}")'""",
        '{{"auths": {{"password": "{}"}}}}',
    ],
)
def test_a_secret_is_known_by_its_place(line):
    assert masking.mask(line.format(X), {}) == line.format("****")
    assert not masking.has_secret(line.format("$NAME"))


@pytest.mark.parametrize("start", ["hf_", "ghp_", "glpat-", "nvapi-", "sk-proj-"])
def test_a_token_is_known_by_its_shape(start):
    assert masking.mask(f"got {start}{X * 3}.", {}) == "got ****."
    assert not masking.has_secret("hf_hub_download_with_a_long_name sk-learn")


def test_a_registered_value_is_masked_as_a_url_spells_it():
    masking.register("a b/c+d", "1")
    assert masking.mask("a b/c+d http://localhost/a%20b%2Fc%2Bd/1", {}) == "**** http://localhost/****/1"


def test_a_report_is_masked_whoever_made_its_findings(capsys, tmp_path):
    masking.register(X)
    found = [Finding("check.a", "fail", None, "read", X, f"At /{X}/.", X, {"log": [X], "env": {"GH_PAT": "hunter2"}})]
    Reporting(tmp_path, None).conclude(found, as_json=False)
    text = capsys.readouterr().out + "".join(path.read_text() for path in tmp_path.glob("*.*"))
    assert "At /****/." in text
    assert X not in text
    assert "hunter2" not in text
