//! KoboldCpp's flags: those of the newest release, and the way back to each older one.

use super::release::Release;
use crate::tools::argparse::Arity::{Any, One, Optional, Several, Two, Zero};
use crate::tools::argparse::{Grammar, Table};

/// A flag's first name is also its key in a config file.
const NEWEST: Table = &[
    (
        Zero,
        "--help|-h --version --launch --usecpu --agent --autofit|--fit|-fit --cli --enableguidance --failsafe
         --foreground --gendefaultsoverwrite --highpriority --ignoremissing
         --jinja|--jinja_tools|--jinja-tools|--jinjatools --lowvram|-nkvo|--no-kv-offload
         --mmprojcpu|--no-mmproj-offload --multiplayer --nocertify --nofastforward
         --noflashattention|--no-flash-attn|-nofa --noavx2 --nobostoken --nommq --nomodel --noshift|--no-context-shift
         --noswa|--swa-full --allow-config-onready --quiet --remotetunnel --singleinstance --smartcontext --usemtp
         --usemlock|--mlock --usemmap --usedirectio|--directio|--direct-io|-dio --websearch --showgui --skiplauncher
         --sdflashattention --sdoffloadcpu --sdvaeauto --ttsgpu --musiclowvram --embeddingsgpu --admin --routermode
         --autoswapmode --flashattention|--flash-attn|-fa --useswa --noblas --nommap|--no-mmap --pipelineparallel
         --nopipelineparallel --sdnotile --sdvaecpu --sdclipgpu --forceversion --sdgendefaults --testmemory
         --run-bundled-agent|--run-agent",
    ),
    (
        One,
        "--config --contextsize|--ctx-size|-c --host --port --threads|-t --agentload --analyze --autofitpadding
         --batchsize|--blasbatchsize|--batch-size|-b --ubatchsize|--ubatch-size|-ub
         --blasthreads|--batchthreads|--threadsbatch|--threads-batch --chatcompletionsadapter --defaultgenamt
         --device|-dev --downloaddir --draftamount|--draft-max|--draft-n|--spec-draft-n-max
         --draftgpulayers|--gpu-layers-draft|--n-gpu-layers-draft|-ngld --draftmodel|--model-draft|-md --exportconfig
         --exporttemplate --gendefaults --genlimit|--promptlimit
         --jinja_kwargs|--jinja-kwargs|--jinjakwargs|--chat-template-kwargs --jinjatemplate|--chat-template-file
         --jinjathink --loramult --maingpu|--main-gpu|-mg --maxrequestsize --mcpfile --mmproj --lazy-mode|--lazymode
         --moe-cache-mib|--moecache --moeexperts --onready --overridekv|--override-kv --overridenativecontext
         --overridetensors|--override-tensor|-ot --parallelrequests|--continuous-batching|--contbatch
         --paralleltotalcontext|--parallel-total-context --password --preloadstory --prompt|-p --quantkv --queuelimit
         --ratelimit --reasoningeffort --savedatafile --splitmode|-sm|--split-mode --swapadding --unpack --visionmaxres
         --visionmaxtokens|--image-max-tokens --visionmintokens|--image-min-tokens --hordemodelname --hordeworkername
         --hordekey --hordemaxctx --hordegenlen --sdaudiovae --sdclampedsoft --sdclip1|--sdclipl --sdclip2|--sdclipg
         --sdclipdevice --sdconvdirect --sdmaingpu --sdmodel --sdphotomaker --sdllm --sdt5xxl --sdthreads --sdtiledvae
         --sdupscaler --sdvae --sdvaedevice --sdvramlimit --whispermodel --ttsmodel --ttswavtokenizer --ttsmaxlen
         --ttsthreads --ttsdir --musicllm --musicembeddings --musicdiffusion --musicvae --embeddingsmodel
         --embeddingsmaxctx --rpcmode --rpcport --rpchost --rpcdevice --rpccache --rpctargets --adminpassword
         --admindir --adminunloadtimeout --reqtimeout --autoswapthreshold --baseconfig --agent-base-url
         --agent-api-key",
    ),
    (
        Optional,
        "--gpulayers|--gpu-layers|--n-gpu-layers|-ngl --benchmark --debugmode --moecpu|--n-cpu-moe|-ncmoe
         --ffncpu|--n-cpu-ffn|-ncffn --smartcache --sdclamped --sdquant --multiuser",
    ),
    (Any, "--usecuda|--usecublas|--usehipblas --usevulkan"),
    (
        Several,
        "--model|-m --tensor_split|--tensorsplit|--tensor-split|-ts --draftgpusplit --lora --ropeconfig --ssl --sdlora
         --sdloramult --hordeconfig --sdconfig",
    ),
];

/// A release, the flags that it added, and the earlier form of those that it changed or removed.
/// The releases from 1.116 to 1.123 were not read: a flag is given to the first that may have it.
const HISTORY: &[(u32, &str, Table)] = &[
    (124, "--paralleltotalcontext", &[]),
    (122, "--ubatchsize", &[]),
    (121, "--ffncpu", &[]),
    (
        116,
        "--agent --agentload --agent-base-url --agent-api-key --run-agent --allow-config-onready --usedirectio
         --lazy-mode --moecache --queuelimit --sdllm --rpccache --autoswapthreshold",
        &[(Zero, "--jinja --jinja_tools|--jinja-tools|--jinjatools"), (One, "--draftamount|--draft-max|--draft-n")],
    ),
    (115, "--reasoningeffort --usemtp", &[]),
    (
        114,
        "--noswa --jinjathink --sdvaedevice --sdclipdevice --sdaudiovae --sdvramlimit --rpcmode --rpcport --rpchost
         --rpcdevice --rpctargets",
        &[(One, "--continuous-batching|--contbatch")],
    ),
    (113, "--contbatch --splitmode --nommq --reqtimeout", &[]),
    (112, "--swapadding --visionmintokens --visionmaxtokens --jinjatemplate --baseconfig", &[]),
    (111, "--jinja_kwargs --autoswapmode", &[]),
    (110, "--sdmaingpu --adminunloadtimeout --routermode", &[(One, "--sdloramult")]),
    (109, "--ttsdir --musicllm --musicembeddings --musicdiffusion --musicvae --musiclowvram", &[]),
    (108, "--autofitpadding", &[(One, "--sdlora")]),
    (107, "--noflashattention --nopipelineparallel --downloaddir --sdupscaler", &[(Two, "--useclblast")]),
    (106, "--device", &[]),
    (105, "--gendefaults --gendefaultsoverwrite --mcpfile", &[(Zero, "--smartcache"), (One, "--sdgendefaults")]),
    (104, "--autofit --pipelineparallel", &[(One, "--forceversion")]),
    (103, "--smartcache", &[]),
    (102, "--jinja --jinja_tools --testmemory", &[]),
    (101, "", &[(One, "--blasbatchsize|--batchsize|--batch-size|-b")]),
    (
        100,
        "--lowvram --sdclipgpu --sdgendefaults",
        &[
            (One, "--blasbatchsize|--batch-size|-b --blasthreads|--threads-batch --sdclipl --sdclipg"),
            (Zero, "--sdclipcpu"),
        ],
    ),
    (
        99,
        "--ratelimit --sdoffloadcpu --sdvaecpu --sdclipcpu",
        &[
            (Zero, "--noshift --usemlock --mmprojcpu --flashattention --nommap"),
            (
                One,
                "--threads --contextsize --maingpu --blasbatchsize --blasthreads --prompt --promptlimit --draftmodel
                 --draftamount --draftgpulayers --overridekv --overridetensors",
            ),
            (Optional, "--gpulayers --moecpu"),
            (Several, "--model --tensor_split|--tensorsplit"),
        ],
    ),
    (
        98,
        "--overridenativecontext --sdflashattention --sdconvdirect",
        &[(Zero, "--sdquant"), (Several, "--tensor_split")],
    ),
    (97, "--moecpu", &[]),
    (96, "", &[(Any, "--usecublas|--usehipblas")]),
    (94, "--sdclampedsoft --sdphotomaker --sdtiledvae", &[(One, "--sdrestrictsquare")]),
    (93, "--maingpu --loramult --sdrestrictsquare --embeddingsmaxctx --embeddingsgpu", &[]),
    (92, "--useswa --singleinstance", &[]),
    (90, "--enableguidance", &[]),
    (89, "--mmprojcpu --overridekv --overridetensors", &[]),
    (87, "--cli --maxrequestsize --embeddingsmodel", &[]),
    (86, "--defaultgenamt --nobostoken", &[(Any, "--usecublas")]),
    (85, "--savedatafile --exporttemplate", &[]),
    (84, "--exportconfig", &[]),
    (83, "--visionmaxres --ttsmaxlen --admin --adminpassword --admindir", &[(One, "--model")]),
    (82, "--analyze --usemmap --ttsmodel --ttswavtokenizer --ttsgpu --ttsthreads", &[]),
    (81, "--version --sdnotile", &[]),
    (80, "--failsafe --websearch --draftgpulayers --draftgpusplit --moeexperts", &[]),
    (79, "--multiplayer --draftmodel --draftamount", &[]),
    (78, "--nofastforward --sdt5xxl --sdclipl --sdclipg", &[]),
];

pub fn grammar(release: Release) -> Grammar {
    let later = HISTORY.iter().take_while(|(minor, ..)| *minor > release.0);
    later.fold(Grammar::new(NEWEST), |grammar, (_, added, earlier)| grammar.without(added).with(earlier))
}

/// What a flag whose value is optional means without one.
pub fn bare_value(key: &str) -> &'static str {
    match key {
        "moecpu" | "ffncpu" => "999",
        "sdquant" => "2",
        _ => "1",
    }
}
