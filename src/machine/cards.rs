//! Cards by name: for `--gpu`, and for a bandwidth that the driver does not tell.
//!
//! Capabilities, multiprocessors and bandwidths are the makers' specifications, and sizes are nvidia-smi's with ECC as
//! shipped. What the driver keeps is that size less the one that llama.cpp prints, in published logs from Linux. A card
//! with no such log has the figure of a sibling. Older drivers keep some 100 MiB less.

use super::{Gpu, Vendor};
use crate::size::MIB;

/// Bandwidths are in decimal gigabytes a second, as makers state them.
pub const GB: u64 = 1_000_000_000;

struct Spec {
    /// What `--gpu` takes.
    short: &'static str,
    /// As the driver gives it, less the brand.
    name: &'static str,
    total_mib: u64,
    reserved_mib: u64,
    /// CUDA's compute capability and the multiprocessors. `None`: an AMD card.
    cuda: Option<(u32, u32)>,
    gb_per_second: u64,
}

const fn nvidia(short: &'static str, name: &'static str, mib: [u64; 2], cuda: (u32, u32), gb_per_second: u64) -> Spec {
    Spec { short, name, total_mib: mib[0], reserved_mib: mib[1], cuda: Some(cuda), gb_per_second }
}

const fn amd(short: &'static str, name: &'static str, total_mib: u64, gb_per_second: u64) -> Spec {
    Spec { short, name, total_mib, reserved_mib: 0, cuda: None, gb_per_second }
}

/// A name that is sold in two sizes stands for the first.
static CARDS: &[Spec] = &[
    nvidia("1060", "GTX 1060 6GB", [6144, 96], (61, 10), 192),
    nvidia("1070", "GTX 1070", [8192, 96], (61, 15), 256),
    nvidia("1080", "GTX 1080", [8192, 96], (61, 20), 320),
    nvidia("1080ti", "GTX 1080 Ti", [11264, 96], (61, 28), 484),
    nvidia("2060", "RTX 2060", [6144, 400], (75, 30), 336),
    nvidia("2070", "RTX 2070", [8192, 400], (75, 36), 448),
    nvidia("2080", "RTX 2080", [8192, 400], (75, 46), 448),
    nvidia("2080ti", "RTX 2080 Ti", [11264, 456], (75, 68), 616),
    nvidia("3050", "RTX 3050", [8192, 304], (86, 20), 224),
    nvidia("3060", "RTX 3060", [12288, 384], (86, 28), 360),
    nvidia("3060ti", "RTX 3060 Ti", [8192, 384], (86, 38), 448),
    nvidia("3070", "RTX 3070", [8192, 384], (86, 46), 448),
    nvidia("3070ti", "RTX 3070 Ti", [8192, 384], (86, 48), 608),
    nvidia("3080", "RTX 3080", [10240, 384], (86, 68), 760),
    nvidia("3080-12g", "RTX 3080", [12288, 384], (86, 70), 912),
    nvidia("3080ti", "RTX 3080 Ti", [12288, 384], (86, 80), 912),
    nvidia("3090", "RTX 3090", [24576, 456], (86, 82), 936),
    nvidia("3090ti", "RTX 3090 Ti", [24564, 456], (86, 84), 1008),
    nvidia("4060", "RTX 4060", [8188, 384], (89, 24), 272),
    nvidia("4060ti-16g", "RTX 4060 Ti", [16380, 440], (89, 34), 288),
    nvidia("4060ti-8g", "RTX 4060 Ti", [8188, 384], (89, 34), 288),
    nvidia("4070", "RTX 4070", [12282, 440], (89, 46), 504),
    nvidia("4070super", "RTX 4070 SUPER", [12282, 440], (89, 56), 504),
    nvidia("4070ti", "RTX 4070 Ti", [12282, 440], (89, 60), 504),
    nvidia("4070tisuper", "RTX 4070 Ti SUPER", [16376, 440], (89, 66), 672),
    nvidia("4080", "RTX 4080", [16376, 440], (89, 76), 717),
    nvidia("4080super", "RTX 4080 SUPER", [16376, 440], (89, 80), 736),
    nvidia("4090", "RTX 4090", [24564, 480], (89, 128), 1008),
    nvidia("5050", "RTX 5050", [8151, 488], (120, 20), 320),
    nvidia("5060", "RTX 5060", [8151, 488], (120, 30), 448),
    nvidia("5060ti-16g", "RTX 5060 Ti", [16311, 488], (120, 36), 448),
    nvidia("5060ti-8g", "RTX 5060 Ti", [8151, 488], (120, 36), 448),
    nvidia("5070", "RTX 5070", [12227, 496], (120, 48), 672),
    nvidia("5070ti", "RTX 5070 Ti", [16303, 496], (120, 70), 896),
    nvidia("5080", "RTX 5080", [16303, 496], (120, 84), 960),
    nvidia("5090", "RTX 5090", [32607, 512], (120, 170), 1792),
    nvidia("a4000", "RTX A4000", [16376, 384], (86, 48), 448),
    nvidia("a5000", "RTX A5000", [24564, 456], (86, 64), 768),
    nvidia("a6000", "RTX A6000", [49140, 608], (86, 84), 768),
    nvidia("6000ada", "RTX 6000 Ada Generation", [49140, 640], (89, 142), 960),
    nvidia("pro6000", "RTX PRO 6000", [97887, 640], (120, 188), 1792),
    nvidia("p40", "Tesla P40", [23040, 136], (61, 30), 346),
    nvidia("p100", "Tesla P100", [16384, 136], (60, 56), 732),
    nvidia("t4", "Tesla T4", [15360, 448], (75, 40), 320),
    nvidia("v100-16g", "V100", [16384, 256], (70, 80), 900),
    nvidia("v100-32g", "V100", [32768, 288], (70, 80), 900),
    nvidia("a10", "A10", [23028, 512], (86, 72), 600),
    nvidia("a10g", "A10G", [23028, 512], (86, 80), 600),
    nvidia("a40", "A40", [46068, 608], (86, 84), 696),
    nvidia("l4", "L4", [23034, 480], (89, 58), 300),
    nvidia("l40", "L40", [46068, 608], (89, 142), 864),
    nvidia("l40s", "L40S", [46068, 608], (89, 142), 864),
    nvidia("a100-80g", "A100", [81920, 768], (80, 108), 2039),
    nvidia("a100-40g", "A100", [40960, 640], (80, 108), 1555),
    nvidia("h100", "H100 80GB HBM3", [81559, 480], (90, 132), 3352),
    nvidia("h100pcie", "H100 PCIe", [81559, 480], (90, 114), 2000),
    nvidia("h100nvl", "H100 NVL", [95830, 512], (90, 132), 3938),
    nvidia("h200", "H200", [143_771, 640], (90, 132), 4800),
    nvidia("b200", "B200", [183_359, 736], (100, 148), 7700),
    amd("7800xt", "Radeon RX 7800 XT", 16368, 624),
    amd("7900xt", "Radeon RX 7900 XT", 20464, 800),
    amd("7900xtx", "Radeon RX 7900 XTX", 24560, 960),
    amd("9060xt", "Radeon RX 9060 XT", 16304, 320),
    amd("9070xt", "Radeon RX 9070 XT", 16304, 640),
    amd("r9700", "Radeon AI PRO R9700", 32624, 640),
    amd("mi300x", "Instinct MI300X", 196_592, 5300),
];

/// Chips that share the RAM, and so have no size of their own. Where one is sold at two speeds, the lower. Apple's
/// Ultra chips are left out: they reach far less of their bandwidth than the speed model allows for.
const UNIFIED: [(&str, u64); 16] = [
    ("M1", 68),
    ("M1 Pro", 200),
    ("M1 Max", 400),
    ("M2", 100),
    ("M2 Pro", 200),
    ("M2 Max", 400),
    ("M3", 100),
    ("M3 Pro", 150),
    ("M3 Max", 300),
    ("M4", 120),
    ("M4 Pro", 273),
    ("M4 Max", 410),
    ("M5", 153),
    ("M5 Pro", 307),
    ("GB10", 273),
    ("Radeon 8060S Graphics", 256),
];

const BRANDS: [&str; 10] = ["nvidia", "geforce", "tesla", "rtx", "gtx", "amd", "radeon", "rx", "instinct", "apple"];

/// Words in a driver's or a cloud's name for a card that the table's names leave out.
const FILLERS: [&str; 7] = ["sxm", "sxm2", "sxm4", "sxm5", "blackwell", "workstation", "edition"];

/// The same for `RTX 5060 Ti 16GB`, `rtx5060ti-16g` and `5060TI-16G`.
pub fn plain_name(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    let letters: String = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !FILLERS.contains(it)).collect();
    let unbranded = BRANDS.iter().fold(letters.as_str(), |rest, brand| rest.strip_prefix(brand).unwrap_or(rest));
    unbranded.strip_suffix("gb").map_or(unbranded.into(), |rest| format!("{rest}g"))
}

pub fn short_names() -> impl Iterator<Item = &'static str> {
    CARDS.iter().map(|card| card.short)
}

fn find(name: &str) -> Option<&'static Spec> {
    let wanted = plain_name(name);
    CARDS.iter().find(|card| {
        let with_size = format!("{}{}g", card.short, card.total_mib.div_ceil(1024));
        [card.short, card.name, &with_size].into_iter().any(|name| plain_name(name) == wanted)
    })
}

/// The card of this name, with nothing running on it.
pub fn idle(name: &str) -> Option<Gpu> {
    let card = find(name)?;
    let (capability, multiprocessors) = card.cuda.unzip();
    Some(Gpu {
        name: card.name.into(),
        vendor: if card.cuda.is_some() { Vendor::Nvidia } else { Vendor::Amd },
        total: card.total_mib * MIB,
        reserved: card.reserved_mib * MIB,
        free: (card.total_mib - card.reserved_mib) * MIB,
        capability,
        multiprocessors,
        bandwidth: Some(card.gb_per_second * GB),
        ..Gpu::default()
    })
}

pub(super) fn bandwidth(name: &str) -> Option<u64> {
    let unified = || UNIFIED.iter().find(|(chip, _)| plain_name(chip) == plain_name(name)).map(|chip| chip.1);
    find(name).map(|card| card.gb_per_second).or_else(unified).map(|gb| gb * GB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_short_name_finds_its_own_card() {
        for card in CARDS {
            assert!(std::ptr::eq(find(card.short).unwrap(), card), "{}", card.short);
        }
    }

    #[test]
    fn names_are_read_as_people_and_drivers_write_them() {
        let found = |name| find(name).map(|card| card.short);
        for name in ["5060ti", "RTX 5060 Ti 16GB", "rtx5060ti-16g", "NVIDIA GeForce RTX 5060 Ti"] {
            assert_eq!(found(name), Some("5060ti-16g"), "{name}");
        }
        assert_eq!([found("H100-80G"), found("3060-12g")], [Some("h100"), Some("3060")]);
        assert_eq!([found("NVIDIA A100-SXM4-40GB"), found("h100-sxm")], [Some("a100-40g"), Some("h100")]);
        assert_eq!(found("NVIDIA RTX PRO 6000 Blackwell Workstation Edition"), Some("pro6000"));
        assert_eq!([found("RTX 3060 Laptop GPU"), found("3060-8g"), found("")], [None; 3]);
        assert_eq!([bandwidth("Apple M4 Pro"), bandwidth("Apple M2 Ultra")], [Some(273 * GB), None]);
    }
}
