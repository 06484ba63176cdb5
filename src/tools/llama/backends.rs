//! Spots a build that cannot use any GPU: it takes `-ngl 99` without complaint, and runs on the CPU.

use std::env::consts::DLL_SUFFIX;
use std::path::Path;

use crate::note::Note;

/// The second is the baseline among the variants that release archives hold.
const CPU: [&str; 2] = ["cpu", "cpu-x64"];
const GPU: [&str; 9] = ["cuda", "hip", "vulkan", "metal", "sycl", "musa", "opencl", "cann", "webgpu"];

/// ggml keeps its backends in one folder. One can also be loaded from elsewhere, so this warns and changes no plan.
pub fn warning(executable: &Path) -> Option<Note> {
    let real = executable.canonicalize().ok()?;
    let folders = [real.parent()?.to_owned(), real.parent()?.with_file_name("lib")];
    let holds = |folder: &Path, names: &[&str]| {
        names.iter().any(|name| folder.join(format!("libggml-{name}{DLL_SUFFIX}")).exists())
    };
    let folder = folders.iter().find(|folder| holds(folder, &CPU))?;
    (!folders.iter().any(|folder| holds(folder, &GPU))).then(|| {
        let found = format!("{} holds no GPU backend", folder.display());
        Note::Warning(format!("this looks like a CPU-only build, which will not use the GPU: {found}"))
    })
}
