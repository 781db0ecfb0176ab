cmake_minimum_required(VERSION 3.21)
project(ucomm LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import libucx; print(libucx.__path__[0], end='')"
  OUTPUT_VARIABLE UCX_DIR
  COMMAND_ERROR_IS_FATAL ANY)

set(SOURCES "${CMAKE_CURRENT_SOURCE_DIR}/src")
set(GENERATED "${CMAKE_CURRENT_BINARY_DIR}" CACHE PATH "Cython's output, which suits any Python")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_SKIP_RPATH ON)

# Clearing and copying small structs with `rep` instructions would cost more than a tiny collective.
include(CheckCCompilerFlag)
check_c_compiler_flag(-mstringop-strategy=libcall HAS_STRINGOP_STRATEGY)
if(HAS_STRINGOP_STRATEGY)
  add_compile_options(-mstringop-strategy=libcall)
endif()

# For scripts/build-wheel. Linking decides which versions of glibc's symbols a module asks for.
if(DEFINED ENV{MANYLINUX_SYSROOT})
  set(SYSROOT "$ENV{MANYLINUX_SYSROOT}")
  add_link_options("--sysroot=${SYSROOT}" "-B${SYSROOT}/usr/lib64" "-L${SYSROOT}/usr/lib64")
endif()

file(GLOB_RECURSE MODULES CONFIGURE_DEPENDS RELATIVE "${SOURCES}" "${SOURCES}/*.pyx")
list(APPEND MODULES ucomm/_util/cython_shared.pyx)  # has no source; cythonize.py writes its C
foreach(module IN LISTS MODULES)
  cmake_path(GET module PARENT_PATH package)
  cmake_path(GET module STEM name)
  string(REPLACE "/" "_" target "${package}/${name}")
  list(APPEND C_FILES "${GENERATED}/${target}.c")
  python_add_library(${target} MODULE WITH_SOABI "${GENERATED}/${target}.c")
  add_dependencies(${target} cythonize)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${package})
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -fno-plt)
  target_include_directories(${target} PRIVATE "${SOURCES}/ucomm/core")
  target_include_directories(${target} SYSTEM PRIVATE "${UCX_DIR}/include" ${Python_NumPy_INCLUDE_DIRS})
  # No path to UCX is recorded: core/ucx/loader.py loads the right copy first.
  target_link_libraries(${target} PRIVATE
    -Wl,--as-needed "${UCX_DIR}/lib/libucp.so" "${UCX_DIR}/lib/libucs.so" m pthread dl)
  install(TARGETS ${target} DESTINATION ${package})
endforeach()

add_custom_target(cythonize
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/scripts/cythonize.py"
          "${SOURCES}" "${GENERATED}"
  BYPRODUCTS ${C_FILES}
  VERBATIM)

file(GLOB REDUCTION_KERNELS CONFIGURE_DEPENDS "${SOURCES}/ucomm/core/kernels/reduce*.c")
file(GLOB LAYOUT_KERNELS CONFIGURE_DEPENDS "${SOURCES}/ucomm/core/kernels/layout*.c"
     "${SOURCES}/ucomm/core/kernels/copy.c")
set_source_files_properties(${REDUCTION_KERNELS} ${LAYOUT_KERNELS} PROPERTIES COMPILE_OPTIONS -O3)
target_sources(ucomm_core_datatype_reduction PRIVATE ${REDUCTION_KERNELS})
target_sources(ucomm_core_datatype_layout PRIVATE ${LAYOUT_KERNELS})
