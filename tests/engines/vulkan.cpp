// Runs SPIR-V on the first Vulkan device, copying each buffer there and back.
#include <vulkan/vulkan.h>

#include <cstring>
#include <vector>

static VkDevice device;
static VkQueue queue;
static VkCommandPool commands;
static uint32_t host_memory;

#define INFO(type) VK_STRUCTURE_TYPE_##type##_INFO

struct Pipeline {
    VkDescriptorSetLayout bindings;
    VkPipelineLayout layout;
    VkPipeline handle;
};

static VkDescriptorType type_of(uint32_t binding, uint32_t count) {
    bool last = binding == count - 1;
    return last ? VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER : VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
}

extern "C" bool open_device() {
    VkApplicationInfo application{.sType = INFO(APPLICATION), .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo info{.sType = INFO(INSTANCE_CREATE), .pApplicationInfo = &application};
    VkInstance instance;
    VkPhysicalDevice physical;
    uint32_t count = 1;
    if (vkCreateInstance(&info, nullptr, &instance) < 0) return false;
    if (vkEnumeratePhysicalDevices(instance, &count, &physical) < 0 || !count) return false;

    VkPhysicalDeviceVulkan12Features newer{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceFeatures2 features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &newer};
    vkGetPhysicalDeviceFeatures2(physical, &features);
    float priority = 1;
    VkDeviceQueueCreateInfo queues{INFO(DEVICE_QUEUE_CREATE), nullptr, 0, 0, 1, &priority};
    VkDeviceCreateInfo request{INFO(DEVICE_CREATE), &features, 0, 1, &queues};
    if (vkCreateDevice(physical, &request, nullptr, &device) < 0) return false;
    vkGetDeviceQueue(device, 0, 0, &queue);

    VkPhysicalDeviceMemoryProperties memory;
    vkGetPhysicalDeviceMemoryProperties(physical, &memory);
    while (!(memory.memoryTypes[host_memory].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT))
        ++host_memory;
    VkCommandPoolCreateInfo pool{INFO(COMMAND_POOL_CREATE)};
    return vkCreateCommandPool(device, &pool, nullptr, &commands) == VK_SUCCESS;
}

// The last of the `count` bindings is the uniform block.
extern "C" Pipeline* load(const uint32_t* code, size_t bytes, const char* entry, uint32_t count) {
    auto pipeline = new Pipeline;
    std::vector<VkDescriptorSetLayoutBinding> bindings;
    for (uint32_t k = 0; k < count; ++k)
        bindings.push_back({k, type_of(k, count), 1, VK_SHADER_STAGE_COMPUTE_BIT});
    VkDescriptorSetLayoutCreateInfo set{
        INFO(DESCRIPTOR_SET_LAYOUT_CREATE), nullptr, 0, count, bindings.data()};
    vkCreateDescriptorSetLayout(device, &set, nullptr, &pipeline->bindings);
    VkPipelineLayoutCreateInfo sets{INFO(PIPELINE_LAYOUT_CREATE), nullptr, 0, 1, &pipeline->bindings};
    vkCreatePipelineLayout(device, &sets, nullptr, &pipeline->layout);

    VkComputePipelineCreateInfo info{.sType = INFO(COMPUTE_PIPELINE_CREATE)};
    info.layout = pipeline->layout;
    info.stage = {INFO(PIPELINE_SHADER_STAGE_CREATE), nullptr, 0, VK_SHADER_STAGE_COMPUTE_BIT};
    info.stage.pName = entry;
    VkShaderModuleCreateInfo module{INFO(SHADER_MODULE_CREATE), nullptr, 0, bytes, code};
    vkCreateShaderModule(device, &module, nullptr, &info.stage.module);
    bool made = !vkCreateComputePipelines(device, nullptr, 1, &info, nullptr, &pipeline->handle);
    return made ? pipeline : nullptr;
}

struct Copy {
    VkBuffer buffer;
    VkDeviceMemory memory;
    void* mapped;
};

static Copy copy_of(const void* data, size_t size) {
    Copy copy;
    auto usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT;
    VkBufferCreateInfo info{INFO(BUFFER_CREATE), nullptr, 0, size, VkBufferUsageFlags(usage)};
    vkCreateBuffer(device, &info, nullptr, &copy.buffer);
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device, copy.buffer, &needs);
    VkMemoryAllocateInfo allocation{INFO(MEMORY_ALLOCATE), nullptr, needs.size, host_memory};
    vkAllocateMemory(device, &allocation, nullptr, &copy.memory);
    vkBindBufferMemory(device, copy.buffer, copy.memory, 0);
    vkMapMemory(device, copy.memory, 0, size, 0, &copy.mapped);
    std::memcpy(copy.mapped, data, size);
    return copy;
}

static void dispatch(Pipeline* pipeline, VkDescriptorSet set, uint32_t groups) {
    VkCommandBuffer list;
    VkCommandBufferAllocateInfo one{
        INFO(COMMAND_BUFFER_ALLOCATE), nullptr, commands, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    vkAllocateCommandBuffers(device, &one, &list);
    VkCommandBufferBeginInfo begin{INFO(COMMAND_BUFFER_BEGIN)};
    vkBeginCommandBuffer(list, &begin);
    auto compute = VK_PIPELINE_BIND_POINT_COMPUTE;
    vkCmdBindPipeline(list, compute, pipeline->handle);
    vkCmdBindDescriptorSets(list, compute, pipeline->layout, 0, 1, &set, 0, nullptr);
    vkCmdDispatch(list, groups, 1, 1);
    vkEndCommandBuffer(list);
    VkSubmitInfo submit{.sType = INFO(SUBMIT), .commandBufferCount = 1, .pCommandBuffers = &list};
    vkQueueSubmit(queue, 1, &submit, nullptr);
    vkQueueWaitIdle(queue);
    vkFreeCommandBuffers(device, commands, 1, &list);
}

// Binding k of `count` is the memory `which[k]`, of `distinct` in all.
extern "C" void launch(Pipeline* pipeline, uint32_t groups, uint32_t count, const size_t* which,
                       uint32_t distinct, void** memories, const size_t* sizes) {
    std::vector<Copy> copies;
    for (uint32_t k = 0; k < distinct; ++k) copies.push_back(copy_of(memories[k], sizes[k]));

    VkDescriptorPool pool;
    VkDescriptorPoolSize room[] = {{type_of(0, 2), count}, {type_of(1, 2), 1}};
    VkDescriptorPoolCreateInfo info{INFO(DESCRIPTOR_POOL_CREATE), nullptr, 0, 1, 2, room};
    vkCreateDescriptorPool(device, &info, nullptr, &pool);
    VkDescriptorSet set;
    VkDescriptorSetAllocateInfo one{
        INFO(DESCRIPTOR_SET_ALLOCATE), nullptr, pool, 1, &pipeline->bindings};
    vkAllocateDescriptorSets(device, &one, &set);
    for (uint32_t k = 0; k < count; ++k) {
        VkDescriptorBufferInfo whole{copies[which[k]].buffer, 0, VK_WHOLE_SIZE};
        VkWriteDescriptorSet write{VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, nullptr, set, k, 0, 1};
        write.descriptorType = type_of(k, count);
        write.pBufferInfo = &whole;
        vkUpdateDescriptorSets(device, 1, &write, 0, nullptr);
    }
    dispatch(pipeline, set, groups);

    vkDestroyDescriptorPool(device, pool, nullptr);
    for (uint32_t k = 0; k < distinct; ++k) {
        std::memcpy(memories[k], copies[k].mapped, sizes[k]);
        vkDestroyBuffer(device, copies[k].buffer, nullptr);
        vkFreeMemory(device, copies[k].memory, nullptr);
    }
}
