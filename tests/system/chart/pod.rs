//! Does a kubelet's part with `runc`: the rendered arguments, variables, mounts and probes.
//! Pods share the machine's network, so each is rendered with a loopback address of its own.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use kesbox_harness::chart::object;
use kesbox_harness::{Client, Daemon, Method, Run, Signal, eventually_some, tool};
use serde_json::{Value, json};

use crate::rig::build::write;

pub struct Pod {
    // In the order in which they end.
    server: Option<Running>,
    sidecar: Option<Running>,
    spec: Value,
    name: String,
    /// Holds `image` as umoci unpacked it, `secrets/NAME` and `claims/NAME`.
    cluster: PathBuf,
    folder: PathBuf,
    anonymous: Client,
}

struct Running {
    runc: Daemon,
    id: String,
    cluster: PathBuf,
}

impl Pod {
    /// Fills the pod's volumes. A pod that had the same name before leaves it only its claim.
    pub fn scheduled(cluster: &Path, name: &str, objects: &[Value], anonymous: Client) -> Self {
        let spec = object(objects, "StatefulSet")["spec"]["template"]["spec"].clone();
        let folder = tempfile::tempdir_in(cluster).unwrap().keep();
        let (name, cluster) = (name.to_owned(), cluster.to_owned());
        let pod = Self { server: None, sidecar: None, spec, name, cluster, folder, anonymous };

        let claim = pod.cluster.join(format!("claims/state-{}", pod.name));
        pod.share(&claim, 0o2775);
        symlink(claim, pod.folder.join("state")).unwrap();
        for volume in list(&pod.spec["volumes"]) {
            let path = pod.folder.join(text(&volume["name"]));
            if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
                symlink(pod.cluster.join("claims").join(claim), path).unwrap();
            } else if let Some(secret) = volume["secret"]["secretName"].as_str() {
                let files = fs::read_dir(pod.cluster.join("secrets").join(secret)).unwrap();
                let files = files.map(Result::unwrap).map(|file| {
                    (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())
                });
                pod.project(&path, files, volume["secret"]["defaultMode"].as_u64().unwrap() as u32);
            } else if volume["configMap"].is_object() {
                let data = object(objects, "ConfigMap")["data"].as_object().unwrap().iter();
                pod.project(&path, data.map(|(name, it)| (name.clone(), text(it).into())), 0o644);
            } else {
                assert!(volume["emptyDir"].is_object(), "{volume}");
                pod.share(&path, 0o2777);
            }
        }
        pod
    }

    pub fn start_sidecar(&mut self) {
        let mut sidecar = self.run(&self.spec["initContainers"][0]);
        sidecar.runc.wait_for_line("listening on");
        self.sidecar = Some(sidecar);
    }

    pub fn kill_sidecar(&mut self) {
        self.sidecar = None;
    }

    /// Runs the join and then the server, and returns what the join printed.
    pub fn start_server(&mut self) -> String {
        let mut join = self.run(&self.spec["initContainers"][1]);
        let status = eventually_some("the join ends", || join.runc.exit_status());
        assert!(status.success(), "{}", join.runc.log());
        let mut server = self.run(&self.spec["containers"][0]);
        server.runc.wait_for_line("listening on");
        self.server = Some(server);
        join.runc.log()
    }

    pub fn passes(&self, probe: &str) -> bool {
        let path = text(&self.spec["containers"][0][probe]["httpGet"]["path"]);
        self.anonymous.try_send(Method::GET, path, "").is_ok_and(|reply| reply.status == 200)
    }

    /// `kubectl exec` in the server's container.
    pub fn exec(&self, args: &[&str]) -> Command {
        let mut command = runc(&self.cluster);
        command.args(["exec", &self.server.as_ref().unwrap().id]).args(args);
        command
    }

    /// The root of the server's container, and of the sidecar's.
    pub fn roots(&self) -> [PathBuf; 2] {
        [&self.server, &self.sidecar].map(|container| {
            let id = &container.as_ref().unwrap().id;
            let state = runc(&self.cluster).args(["state", id]).succeeds();
            format!("/proc/{}/root", serde_json::from_str::<Value>(&state).unwrap()["pid"]).into()
        })
    }

    /// Deletes the pod gracefully, and calls `unroute` during its pause before stopping.
    pub fn delete(mut self, unroute: impl FnOnce()) {
        unroute();
        let pause = &self.spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"];
        std::thread::sleep(Duration::from_secs(pause.as_u64().unwrap()));
        for container in [&mut self.server, &mut self.sidecar].into_iter().flatten() {
            assert!(container.runc.end(Signal::SIGTERM).success(), "{}", container.runc.log());
        }
    }

    fn run(&self, container: &Value) -> Running {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let id = format!("kesbox-test-{}-{number}", std::process::id());
        let bundle = self.folder.join(&id);
        write(&bundle.join("config.json"), self.runtime_config(container).to_string());
        let runc =
            Daemon::start(runc(&self.cluster).args(["run", "--bundle"]).arg(bundle).arg(&id));
        Running { runc, id, cluster: self.cluster.clone() }
    }

    /// The image's own settings, with the pod's laid over them.
    fn runtime_config(&self, container: &Value) -> Value {
        let image = self.cluster.join("image");
        let mut config: Value =
            serde_json::from_slice(&fs::read(image.join("config.json")).unwrap()).unwrap();
        let (pod, own) = (&self.spec["securityContext"], &container["securityContext"]);
        config["hostname"] = self.name.as_str().into();
        config["root"] =
            json!({"path": image.join("rootfs"), "readonly": own["readOnlyRootFilesystem"]});
        array(&mut config["linux"]["namespaces"]).retain(|it| it["type"] != "network");

        let process = &mut config["process"];
        process["terminal"] = false.into();
        process["user"] = json!({
            "uid": pod["runAsUser"], "gid": pod["runAsGroup"], "additionalGids": [pod["fsGroup"]],
        });
        process["noNewPrivileges"] = (own["allowPrivilegeEscalation"] == false).into();
        assert_eq!(own["capabilities"], json!({"drop": ["ALL"]}));
        process["capabilities"] = json!({});
        // The least that a container runtime gives.
        process["rlimits"] = json!([{"type": "RLIMIT_MEMLOCK", "soft": 65536, "hard": 65536}]);
        array(&mut process["args"]).extend(list(&container["args"]).cloned());
        let variable = |it: &Value| format!("{}={}", text(&it["name"]), text(&it["value"])).into();
        array(&mut process["env"]).extend(list(&container["env"]).map(variable));

        for mount in list(&container["volumeMounts"]) {
            let mut source = self.folder.join(text(&mount["name"]));
            if let Some(folder) = mount["subPath"].as_str() {
                source.push(folder);
                self.share(&source, 0o2775);
            }
            let options = ["rbind", if mount["readOnly"] == true { "ro" } else { "rw" }];
            array(&mut config["mounts"]).push(json!({
                "type": "bind", "source": source, "destination": mount["mountPath"], "options": options,
            }));
        }
        config
    }

    /// Lays files out as the kubelet does, behind links that it can swap all at once.
    fn project(&self, path: &Path, files: impl Iterator<Item = (String, Vec<u8>)>, mode: u32) {
        self.share(path, 0o3777);
        self.share(&path.join("..first"), 0o2755);
        symlink("..first", path.join("..data")).unwrap();
        for (name, content) in files {
            write(&path.join("..first").join(&name), content);
            symlink(Path::new("..data").join(&name), path.join(&name)).unwrap();
            fs::set_permissions(path.join(name), Permissions::from_mode(mode)).unwrap();
        }
    }

    /// Makes a folder that belongs to root and to the pod's `fsGroup`.
    fn share(&self, path: &Path, mode: u32) {
        fs::create_dir_all(path).unwrap();
        let group = self.spec["securityContext"]["fsGroup"].as_u64().unwrap() as u32;
        chown(path, None, Some(group)).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Killing `runc run` would leave its container running.
        let _ = runc(&self.cluster).args(["delete", "--force", &self.id]).output();
    }
}

fn runc(cluster: &Path) -> Command {
    let mut command = tool("/usr/sbin/runc");
    command.arg("--root").arg(cluster.join("runc"));
    command
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn array(value: &mut Value) -> &mut Vec<Value> {
    value.as_array_mut().unwrap()
}
