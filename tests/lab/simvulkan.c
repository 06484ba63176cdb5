// Makes Mesa's software Vulkan driver pass for the first simulated card. ggml's Vulkan backend then allocates what
// it would on a discrete card without matrix cores, on the books of simgpu.c. Shaders and copies do nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <vulkan/vulkan.h>

int cudaMalloc(void **at, size_t size), cudaFree(void *at), cudaMemGetInfo(size_t *left, size_t *total);

enum { ON_CARD, IN_RAM, MAX_BLOCKS = 4096 };
static struct { VkDeviceMemory memory; void *charge; } blocks[MAX_BLOCKS];
static VkInstance instance;

static PFN_vkVoidFunction real(const char *name) {
    return ((PFN_vkGetInstanceProcAddr)dlsym(dlopen("libvulkan.so.1", RTLD_LAZY), "vkGetInstanceProcAddr"))(instance, name);
}
#define REAL(name) ((PFN_##name)real(#name))

static void make_discrete(VkPhysicalDeviceProperties *p) {
    p->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    p->limits.maxStorageBufferRange = UINT32_MAX;
    p->limits.maxComputeSharedMemorySize = 64 << 10;
}

static void properties(VkPhysicalDevice device, VkPhysicalDeviceProperties *p) {
    REAL(vkGetPhysicalDeviceProperties)(device, p);
    make_discrete(p);
}

static void properties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *p) {
    REAL(vkGetPhysicalDeviceProperties2)(device, p);
    make_discrete(&p->properties);
    for (VkBaseOutStructure *part = p->pNext; part; part = part->pNext) {
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES)
            ((VkPhysicalDeviceMaintenance3Properties *)part)->maxMemoryAllocationSize = UINT32_MAX;
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES)
            ((VkPhysicalDeviceMaintenance4Properties *)part)->maxBufferSize = UINT32_MAX;
    }
}

// Mesa has one kind of memory. A card has its own, which the host cannot write to.
static void memory_kinds(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *p) {
    size_t left, total;
    cudaMemGetInfo(&left, &total);
    VkMemoryPropertyFlags host = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    *p = (VkPhysicalDeviceMemoryProperties){
        2, {{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, ON_CARD}, {host, IN_RAM}}, 2, {{total, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {1ULL << 40}}};
}

static void memory_kinds2(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *p) { memory_kinds(device, &p->memoryProperties); }

static void requirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *r) {
    REAL(vkGetBufferMemoryRequirements)(device, buffer, r);
    r->memoryTypeBits = 1 << ON_CARD | 1 << IN_RAM;
}

static int block_of(VkDeviceMemory memory) {
    for (int i = 0; i < MAX_BLOCKS; i++) if (blocks[i].memory == memory) return i;
    return -1;
}

static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo *asked, const VkAllocationCallbacks *with, VkDeviceMemory *memory) {
    void *charge = 0;
    VkMemoryAllocateInfo info = {asked->sType, 0, asked->allocationSize, 0};
    if (asked->memoryTypeIndex == ON_CARD) {
        if (cudaMalloc(&charge, info.allocationSize)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
        info.allocationSize = 4096;  // nothing ever touches it
    }
    VkResult result = REAL(vkAllocateMemory)(device, &info, with, memory);
    int i = block_of(VK_NULL_HANDLE);
    blocks[i].memory = *memory, blocks[i].charge = charge;
    return result;
}

static void release(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks *with) {
    int i = block_of(memory);
    cudaFree(blocks[i].charge);
    blocks[i].memory = VK_NULL_HANDLE, blocks[i].charge = 0;
    REAL(vkFreeMemory)(device, memory, with);
}

static VkResult pipelines(VkDevice device, VkPipelineCache cache, uint32_t n, const void *infos, const void *with, VkPipeline *out) {
    while (n--) out[n] = (VkPipeline)blocks;
    return VK_SUCCESS;
}

static void nothing(void) {}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance asked_of, const char *name) {
    static const struct { const char *name; void *function; } ours[] = {
        {"vkGetPhysicalDeviceProperties", properties}, {"vkGetPhysicalDeviceProperties2", properties2},
        {"vkGetPhysicalDeviceMemoryProperties", memory_kinds}, {"vkGetPhysicalDeviceMemoryProperties2", memory_kinds2},
        {"vkGetBufferMemoryRequirements", requirements}, {"vkAllocateMemory", allocate}, {"vkFreeMemory", release},
        {"vkCreateComputePipelines", pipelines}, {"vkDestroyPipeline", nothing}, {"vkUpdateDescriptorSets", nothing},
        {"vkCmdBindPipeline", nothing}, {"vkCmdBindDescriptorSets", nothing}, {"vkCmdPushConstants", nothing},
        {"vkCmdDispatch", nothing}, {"vkCmdCopyBuffer", nothing}, {"vkCmdFillBuffer", nothing}, {"vkCmdPipelineBarrier", nothing},
    };
    if (asked_of) instance = asked_of;
    for (size_t i = 0; i < sizeof ours / sizeof *ours; i++)
        if (!strcmp(name, ours[i].name)) return ours[i].function;
    return real(name);
}
