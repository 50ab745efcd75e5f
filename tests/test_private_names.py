"""Each private name of torch, Triton and transformers that the source uses, so that an upgrade fails here by name."""

import ast
import functools
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers

import gptoss_compile
from benchmarks import models

pytestmark = pytest.mark.oldest

MEMBERS = {  # Of a module or a class.
    "torch": "_C _TorchCompileInductorWrapper _assert_async _dynamo _foreach_copy_ _functorch _guards _logging _ops",
    "torch._C": """_AutoDispatchBelowAutograd _SetExcludeDispatchKeyGuard _are_functorch_transforms_active
        _current_graph_task_id _disabled_torch_function_impl _dispatch_key_parse _is_any_autocast_enabled
        _len_torch_dispatch_stack _len_torch_function_stack _swap_tensor_impl DispatchKey DispatchKeySet TensorBase""",
    "torch._C._dynamo.guards": "dict_version",
    "torch._C._functorch": "TransformType peek_interpreter_stack",
    "torch._dynamo": "config exc lookup_backend mark_dynamic register_backend",
    "torch._dynamo.comptime:ComptimeContext": "_i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "torch._dynamo.config": "_config _get_dict",
    "torch._dynamo.guards": "GuardManagerType install_guard",
    "torch._dynamo.variables.torch_function": "TorchFunctionModeStackStateManager torch_function_mode_stack_state_mgr",
    "torch._guards.TracingContext": "get",
    "torch._higher_order_ops.utils": "setup_compilation_env",
    "torch._inductor": "config",
    "torch._inductor.runtime.cache_dir_utils": "cache_dir",
    "torch._subclasses.fake_tensor": "is_fake",
    "torch.Tensor": "_backward_hooks _cdata _make_wrapper_subclass _post_accumulate_grad_hooks _use_count _version",
    "torch.autograd.Variable": "_execution_engine",
    "torch.autograd.forward_ad": "_current_level",
    "torch.fx._symbolic_trace": "_maybe_revert_all_patches",
    "torch.fx.experimental._config": "use_duck_shape",
    "torch.nn.modules.module": """_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks
        _global_forward_pre_hooks""",
    "torch.ops.aten": "_foreach_lerp_ _foreach_zero_ _grouped_mm _to_copy",
    "torch.overrides": "_get_current_function_mode_stack",
    "torch.utils._device": "DeviceContext",
    "torch.utils._python_dispatch": """_disable_current_modes _get_current_dispatch_mode_stack
        return_and_correct_aliasing""",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "transformers.modeling_utils": "_get_resolved_checkpoint_files",
    "transformers.utils.output_capturing": "_active_collector",
    "triton.compiler.CompiledKernel": "_init_handles",
    "triton.runtime.JITFunction": "_do_compile",
    "triton.runtime._async_compile": "AsyncCompileMode active_mode",
} | ({"torch._C ": "_cuda_getCurrentRawStream"} if torch.version.cuda else {})
EXPORT_FLAGS = "_is_compiling_flag _is_exporting_flag", "_IS_EXPORTING _REMOVE_OBJ_FROM_TLS _STASH_OBJ_IN_TLS"
MEMBERS["torch.compiler"] = EXPORT_FLAGS[not hasattr(torch.compiler, "_is_exporting_flag")]
ATTRIBUTES = {  # Of an instance.
    torch.nn.Identity: """_apply _backward_pre_hooks _buffers _compiled_call_impl _forward_hooks
        _forward_hooks_always_called _forward_hooks_with_kwargs _forward_pre_hooks _forward_pre_hooks_with_kwargs
        _get_backward_hooks _get_backward_pre_hooks _is_full_backward_hook _load_from_state_dict _modules _parameters
        _replicate_for_data_parallel""",
    torch.fx.Graph: "_root",
    lambda: torch.ops.aten.add.Tensor: "_schema",
    transformers.AttentionInterface: "_global_mapping _local_mapping",
    transformers.GptOssConfig: "_attn_implementation _experts_implementation _name_or_path",
    functools.cache(lambda: models.build("tiny", "cpu")): """_assisted_decoding _beam_search _ep_plan
        _extract_generation_mode_kwargs _get_logits_processor _keys_to_ignore_on_load_unexpected _prefill
        _prepare_generation_config _sample _supports_default_dynamic_cache _supports_logits_to_keep
        _update_model_kwargs_for_generation _valid_auto_compile_criteria""",
}
SET_LATER = {  # Their owners set them as they go, so the name is looked for in the code that does.
    "torch.nn.parameter": "_is_param",
    "transformers.generation.utils": "_is_user_defined _pad_token_tensor",
    "transformers.modeling_utils": "_gradient_checkpointing_func _is_hf_initialized _loss_function _use_kernels",
    "transformers.utils.output_capturing": "_output_capturing_hooks_installed output_capturing_hook",
    "accelerate.hooks": "_hf_hook _old_forward",
}
PYTHONS = {"_asdict", "_fields", "_replace"}


def pairs(table):
    return [pytest.param(owner, name, id=name) for owner, names in table.items() for name in names.split()]


@pytest.mark.parametrize(("owner", "name"), pairs(MEMBERS))
def test_a_member(owner, name):
    assert hasattr(pkgutil.resolve_name(owner.strip()), name)


@pytest.mark.parametrize(("make", "name"), pairs(ATTRIBUTES))
def test_an_attribute(make, name):
    assert hasattr(make(), name)


@pytest.mark.parametrize(("module", "name"), pairs(SET_LATER))
def test_a_name_that_is_set_later(module, name):
    assert name in inspect.getsource(pkgutil.resolve_name(module))


def test_the_lists_are_whole():
    package = Path(gptoss_compile.__file__).parent
    files = {*package.rglob("*.py"), *(package / "ops").rglob("*.py"), *(package / "passes").rglob("*.py")}
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    reads = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = ("self", "cls", "ops", "torch.ops.gptoss")
    used = {node.attr for node in reads if ast.unparse(node.value) not in ours}
    used |= {
        alias.name for node in nodes if isinstance(node, ast.ImportFrom) and not node.level for alias in node.names
    }
    listed = (
        " ".join([*MEMBERS, *MEMBERS.values(), *ATTRIBUTES.values(), *SET_LATER.values()]).replace(".", " ").split()
    )
    unlisted = used - own - PYTHONS - {*listed, "_cuda_getCurrentRawStream", *" ".join(EXPORT_FLAGS).split()}
    assert not {name for name in unlisted if name.startswith("_") and not name.endswith("__")}
