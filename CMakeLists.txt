# Builds the CPU kernels and the launcher of the CUDA ones. `pip install` runs this.
cmake_minimum_required(VERSION 3.20)
project(jaxfit LANGUAGES CXX)

option(JAXFIT_STRICT "Treat warnings as errors" OFF)
option(JAXFIT_SANITIZE "Check every access and all arithmetic as the kernels run" OFF)

# The library is loaded with ctypes, so Python is needed only to find jaxlib's headers.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE JAXLIB COMMAND_ERROR_IS_FATAL ANY)

add_library(kernels MODULE jaxfit/_kernels/cpu/handlers.cc jaxfit/_kernels/gpu/launcher.cc)
find_package(Threads REQUIRED)
target_link_libraries(kernels PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
set_target_properties(kernels PROPERTIES
  PREFIX "lib" OUTPUT_NAME "jaxfit" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(kernels SYSTEM PRIVATE "${JAXLIB}/include")
# Fused multiplications would make the bits depend on the processor.
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)

if(JAXFIT_STRICT)
  target_compile_options(kernels PRIVATE -Wall -Wextra -Werror)
endif()
if(JAXFIT_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_definitions(kernels PRIVATE JAXFIT_SANITIZE _GLIBCXX_ASSERTIONS)
  target_compile_options(kernels PRIVATE ${SANITIZERS} -O1 -g1)
  target_link_options(kernels PRIVATE ${SANITIZERS})
endif()

install(TARGETS kernels LIBRARY DESTINATION jaxfit/_kernels)
