"""Uses a key through hvac, which finds the server in the VAULT_* variables."""

import os

import hvac

certificate = (os.environ["VAULT_CLIENT_CERT"], os.environ["VAULT_CLIENT_KEY"])
client = hvac.Client(cert=certificate, token="unused")
assert client.is_authenticated()
transit = client.secrets.transit

transit.create_key("py")
sealed: str = transit.encrypt_data("py", plaintext="aGk=")["data"]["ciphertext"]
transit.rotate_key("py")
moved: str = transit.rewrap_data("py", ciphertext=sealed)["data"]["ciphertext"]
assert moved.startswith("vault:v2:")
batch = transit.decrypt_data("py", batch_input=[{"ciphertext": sealed}, {"ciphertext": moved}])
assert [item["plaintext"] for item in batch["data"]["batch_results"]] == ["aGk=", "aGk="]
assert len(transit.generate_data_key("py", key_type="plaintext")["data"]["plaintext"]) == 44
assert transit.generate_hmac("py", hash_input="aGk=")["data"]["hmac"].startswith("vault:v1:")
assert "py" in transit.list_keys()["data"]["keys"]

transit.update_key_configuration("py", deletion_allowed=True)
transit.delete_key("py")
try:
    transit.read_key("py")
except hvac.exceptions.InvalidPath:
    print("deleted")
