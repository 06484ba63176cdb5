//! Kubernetes manifests. A pod is given GPUs of its own, so nothing runs beside it.

use anyhow::Result;

use super::Deployment;
use super::container::{self, Container};
use super::launch::{Gpus, Launch};
use super::variables::{Reference, UNKNOWN, Variables};
use crate::yaml::Node;

/// A quantity's suffixes that are not binary.
const DECIMAL_UNITS: [(char, f64); 4] = [('k', 1e3), ('M', 1e6), ('G', 1e9), ('T', 1e12)];

pub fn read(documents: &[Node], start: &Launch) -> Result<Deployment> {
    let objects: Vec<_> = documents.iter().flat_map(|it| std::iter::once(it).chain(it["items"].items())).collect();
    let config_maps: Vec<_> = objects.iter().copied().filter(|it| it["kind"].text() == Some("ConfigMap")).collect();
    let mut entries = Vec::new();
    for object in objects.iter().filter(|object| object["kind"].text().is_some()) {
        let workload = object["metadata"]["name"].text().or(object["kind"].text()).unwrap_or_default();
        for pod in pods(&object["spec"]) {
            for spec in pod["initContainers"].items().iter().chain(pod["containers"].items()) {
                let name = format!("{workload}/{}", spec["name"].text().unwrap_or_default());
                let first_key = spec.entries().first().map_or(spec.line, |(_, value)| value.line);
                let mut launch = start.entry(&name, first_key)?;
                describe(spec, pod, &config_maps, &mut launch)?.start(&mut launch)?;
                entries.push(launch);
            }
        }
    }
    Ok(Deployment { entries, ..Deployment::default() })
}

/// Wherever they lie, since each kind of workload has its own place for them.
fn pods(node: &Node) -> Vec<&Node> {
    if !node["containers"].items().is_empty() {
        return vec![node];
    }
    node.entries().into_iter().map(|(_, value)| value).chain(node.items()).flat_map(pods).collect()
}

fn describe(spec: &Node, pod: &Node, config_maps: &[&Node], launch: &mut Launch) -> Result<Container> {
    set_variables(spec, config_maps, launch)?;
    let text = |node: &Node| node.text().map(String::from);
    let host_path = |mount: &Node| {
        let volume = pod["volumes"].items().iter().find(|volume| volume["name"].text() == mount["name"].text())?;
        let below = mount["subPath"].text().unwrap_or_default();
        Some((format!("{}/{below}", volume["hostPath"]["path"].text()?), text(&mount["mountPath"])?))
    };
    let resources = &spec["resources"];
    let mut container = Container {
        image: text(&spec["image"]).unwrap_or_default(),
        entrypoint: Some(launch.listed(&spec["command"], fill)?).filter(|words| !words.is_empty()),
        command: launch.listed(&spec["args"], fill)?,
        variables: launch.variables.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        volumes: spec["volumeMounts"].items().iter().filter_map(host_path).collect(),
        folder: text(&spec["workingDir"]),
        // A claim's devices are described elsewhere.
        gpus: (!resources["claims"].items().is_empty()).then_some(Gpus::All),
        runtime: text(&pod["runtimeClassName"]),
        memory_limit: resources["limits"]["memory"].text().and_then(|text| quantity(text, launch)),
    };
    for (name, count) in [&resources["requests"], &resources["limits"]].into_iter().flat_map(Node::entries) {
        if ["/gpu", "/gpu.shared"].iter().any(|end| name.ends_with(end)) || name.starts_with("nvidia.com/mig-") {
            container.add_gpu_count(count.text().unwrap_or_default(), launch);
        }
    }
    Ok(container)
}

fn set_variables(spec: &Node, config_maps: &[&Node], launch: &mut Launch) -> Result<()> {
    let config_map = |reference: &Node| {
        let name = reference["name"].text()?;
        config_maps.iter().find(|map| map["metadata"]["name"].text() == Some(name)).map(|map| &map["data"])
    };
    launch.variables.clear();
    for source in spec["envFrom"].items() {
        let (reference, prefix) = (&source["configMapRef"], source["prefix"].text().unwrap_or_default());
        let missing = reference["name"].text().filter(|_| config_map(reference).is_none());
        launch.unread.extend(missing.map(|name| format!("the ConfigMap {name}")));
        for (name, value) in config_map(reference).into_iter().flat_map(Node::entries) {
            launch.variables.set(&format!("{prefix}{name}"), value.text().unwrap_or_default())?;
        }
    }
    for variable in spec["env"].items() {
        let reference = &variable["valueFrom"]["configMapKeyRef"];
        let value = match variable["valueFrom"].is_missing() {
            true => fill(&mut launch.variables, variable["value"].text().unwrap_or_default())?,
            false => {
                let known = config_map(reference).zip(reference["key"].text()).and_then(|(data, key)| data[key].text());
                known.unwrap_or(UNKNOWN).into()
            }
        };
        launch.variables.set(variable["name"].text().unwrap_or_default(), &value)?;
    }
    Ok(())
}

/// Only `$(NAME)` is Kubernetes's own, and one that is not set stays as it is.
fn fill(variables: &mut Variables, text: &str) -> Result<String> {
    variables.fill(text, |variables, reference| match reference {
        Reference::Parentheses(name) => Ok(variables.get(name).map(String::from)),
        _ => Ok(None),
    })
}

fn quantity(text: &str, launch: &mut Launch) -> Option<u64> {
    let decimal = |(suffix, unit): (char, f64)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit);
    let bytes = DECIMAL_UNITS.into_iter().find_map(decimal).or_else(|| text.parse().ok());
    bytes.map(|bytes| bytes as u64).or_else(|| container::memory_limit(text, launch))
}
