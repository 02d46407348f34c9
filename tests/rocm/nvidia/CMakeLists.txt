if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 90)
endif()
enable_language(CUDA)

# HIP calls the driver directly. Linking an empty library of its name needs no driver here.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(driver_name SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
set_target_properties(driver_name PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# HIP declares its calls for graphs only to nvcc.
get_target_property(driver_sources hwsafe_hip_driver INTERFACE_SOURCES)
set_source_files_properties(${driver_sources} PROPERTIES LANGUAGE CUDA)

get_directory_property(kernels DIRECTORY ${root} DEFINITION HWSAFE_KERNELS)
list(TRANSFORM kernels PREPEND ${root}/)
hwsafe_add_backend(rocm_on_nvidia ${root}/csrc/hip/bindings.cpp ${kernels})
target_link_libraries(rocm_on_nvidia PRIVATE hwsafe_hip_driver driver_name)
target_link_options(rocm_on_nvidia PRIVATE LINKER:--no-as-needed)
target_compile_definitions(rocm_on_nvidia PRIVATE __HIP_PLATFORM_NVIDIA__)
target_compile_options(rocm_on_nvidia PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/cuda13.h)
target_include_directories(rocm_on_nvidia PRIVATE ${root}/csrc/hip)
target_include_directories(rocm_on_nvidia SYSTEM PRIVATE
  ${TOOLCHAIN}/nvidia/include ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(rocm_on_nvidia PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
