"""The project itself. The image has it in /opt/project, installed as editable."""
