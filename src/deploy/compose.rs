//! Docker Compose files.

use std::collections::BTreeMap;

use anyhow::Result;

use super::container::{self, Container};
use super::launch::{Gpus, Launch};
use super::variables::Variables;
use super::{Deployment, Together, docker};
use crate::yaml::Node;

const ADVICE: &str = "check the file that `docker compose config` prints";

pub fn is_project(document: &Node) -> bool {
    !document["services"].is_missing() || !document["include"].is_missing()
}

pub fn read(project: &Node, mut start: Launch) -> Result<Deployment> {
    // The shell's variables beat those in the file.
    let mut defaults = start.variables_in(".env", false)?;
    defaults.retain(|(name, _)| start.variables.get(name).is_none());
    defaults.iter().try_for_each(|(name, value)| start.variables.set(name, value))?;

    let (mut entries, mut always, mut profiles) = (Vec::new(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (index, (name, service)) in project["services"].entries().into_iter().enumerate() {
        let mut launch = start.entry(name, service.line)?;
        let container = describe(service, &mut launch)?;
        if container.image.is_empty() && !service["image"].is_missing() && container.gpus.is_some() {
            launch.fail("its image is a variable that is not set");
            launch.may_hide_tool = true;
        }
        container.start(&mut launch)?;
        if !service["extends"].is_missing() {
            launch.fail(format!("`extends` is not followed; {ADVICE}"));
            launch.may_hide_tool = service["image"].is_missing();
        }
        entries.push(launch);
        let own: Vec<_> = service["profiles"].items().iter().filter_map(Node::text).collect();
        always.extend(own.is_empty().then_some(Together::One(index)));
        own.into_iter().for_each(|profile| profiles.entry(profile).or_default().push(Together::One(index)));
    }
    if !project["include"].is_missing() {
        let fault = Some(format!("it is not followed; {ADVICE}"));
        entries.push(Launch { fault, may_hide_tool: true, ..start.entry("include", project["include"].line)? });
    }
    // Profiles are most often alternatives, such as one for each model.
    always.push(Together::OneOf(profiles.into_values().map(Together::All).collect()));
    Ok(Deployment { entries, together: Together::All(always), sections: None })
}

/// Only what bears on memory is filled in, so that a port's variable need not be set.
fn describe(service: &Node, launch: &mut Launch) -> Result<Container> {
    let mut container = Container {
        image: text(&service["image"], launch)?.unwrap_or_default(),
        entrypoint: words(&service["entrypoint"], launch)?,
        command: words(&service["command"], launch)?.unwrap_or_default(),
        folder: text(&service["working_dir"], launch)?,
        runtime: text(&service["runtime"], launch)?,
        ..Container::default()
    };
    for file in service["env_file"].one_or_more() {
        let path = text(if file.text().is_some() { file } else { &file["path"] }, launch)?.unwrap_or_default();
        container.variables.extend(launch.variables_in(&path, file["required"].boolean() != Some(false))?);
    }
    for entry in launch.listed(&service["environment"], Variables::expand)? {
        container.variables.extend(docker::variable(&entry, launch));
    }
    for (name, value) in service["environment"].entries() {
        let own = text(value, launch)?.map(|value| (name.to_owned(), value));
        container.variables.extend(own.or_else(|| docker::variable(name, launch)));
    }
    for volume in service["volumes"].items() {
        container.add_volume(&text(volume, launch)?.unwrap_or_default());
        container.volumes.extend(text(&volume["source"], launch)?.zip(text(&volume["target"], launch)?));
    }
    let resources = &service["deploy"]["resources"];
    let limit = text(&resources["limits"]["memory"], launch)?.or(text(&service["mem_limit"], launch)?);
    container.memory_limit = limit.and_then(|limit| container::memory_limit(&limit, launch));

    for device in service["devices"].items() {
        let source = if device.text().is_some() { device } else { &device["source"] };
        container.add_device(&text(source, launch)?.unwrap_or_default());
    }
    for request in resources["reservations"]["devices"].items().iter().chain(service["gpus"].one_or_more()) {
        let names = launch.listed(&request["device_ids"], Variables::expand)?;
        for name in &names {
            container.add_gpus(Gpus::named(name.rsplit('=').next().unwrap_or_default()));
        }
        if names.is_empty() {
            container.add_gpu_count(text(&request["count"], launch)?.as_deref().unwrap_or("all"), launch);
        }
    }
    // Swarm's way.
    for resource in
        resources["reservations"]["generic_resources"].items().iter().map(|it| &it["discrete_resource_spec"])
    {
        if resource["kind"].text().is_some_and(|kind| kind.to_ascii_lowercase().contains("gpu")) {
            container.add_gpu_count(&text(&resource["value"], launch)?.unwrap_or_default(), launch);
        }
    }
    Ok(container)
}

fn text(node: &Node, launch: &mut Launch) -> Result<Option<String>> {
    node.text().map(|text| launch.variables.expand(text)).transpose()
}

fn words(node: &Node, launch: &mut Launch) -> Result<Option<Vec<String>>> {
    match text(node, launch)? {
        Some(line) => Ok(Some(launch.split(&line))),
        None if node.is_missing() => Ok(None),
        None => launch.listed(node, Variables::expand).map(Some),
    }
}
