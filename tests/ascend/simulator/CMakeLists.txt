# The simulated CANN libraries. They are for tests alone, and are never installed.
cmake_minimum_required(VERSION 3.24)
project(acl_simulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)

add_library(ascendcl SHARED
  memory.cpp operators.cpp runtime.cpp streams.cpp tensor.cpp unsimulated.cpp)
target_include_directories(ascendcl SYSTEM PRIVATE ${HWSAFE_ACL_INCLUDE_DIR})
target_compile_options(ascendcl PRIVATE
  -O2 -Wall -Wextra -Werror -fno-strict-aliasing -fno-semantic-interposition)

# torch_npu opens each of these by name, and finds every symbol through their one dependency.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
foreach(name acl_op_compiler acl_tdt_channel ge_runner graph hccl opapi)
  add_library(${name} SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
  target_link_libraries(${name} PRIVATE -Wl,--no-as-needed ascendcl)
endforeach()
