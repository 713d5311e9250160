/* cuRAND's generators on the GPU, whose library links the runtime statically. Each generator is only its stream. */
#include "simulator.h"

enum { LAUNCH_FAILURE = 201 };

CREATES_HANDLE(curandCreateGenerator)

API int curandSetStream(Stream **generator, Stream *stream) {
    *generator = stream;
    return SUCCESS;
}

API int curandDestroyGenerator(void) { return SUCCESS; }
ALIAS(curandSetPseudoRandomGeneratorSeed, curandDestroyGenerator);
ALIAS(curandSetGeneratorOffset, curandDestroyGenerator);
ALIAS(curandSetGeneratorOrdering, curandDestroyGenerator);
ALIAS(curandSetQuasiRandomGeneratorDimensions, curandDestroyGenerator);
ALIAS(curandGenerateSeeds, curandDestroyGenerator);

API int curandGenerate(Stream **generator) {
    static bool recorded;
    return launch_in_library("curandGenerate", "cuRAND", &recorded, *generator) ? SUCCESS : LAUNCH_FAILURE;
}
ALIAS(curandGenerateLongLong, curandGenerate);
ALIAS(curandGenerateUniform, curandGenerate);
ALIAS(curandGenerateUniformDouble, curandGenerate);
ALIAS(curandGenerateNormal, curandGenerate);
ALIAS(curandGenerateNormalDouble, curandGenerate);
ALIAS(curandGenerateLogNormal, curandGenerate);
ALIAS(curandGenerateLogNormalDouble, curandGenerate);
ALIAS(curandGeneratePoisson, curandGenerate);

/* The functions above could not serve one of the real library's generators. */
API int curandCreateGeneratorHost(void) {
    static bool recorded;
    return not_simulated("curandCreateGeneratorHost", CALLER, &recorded, LAUNCH_FAILURE);
}
